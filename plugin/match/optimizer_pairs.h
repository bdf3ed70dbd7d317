// Which saved parameter and group of an optimizer is which live one.
#pragma once

#include "match/matching.h"

namespace torchcairn {

constexpr size_t kUnpaired = SIZE_MAX;

struct SavedParameter {
  Value name;
  size_t group = 0;
  EntryId slots = kNoId;
  bool is_paired = false;
};

struct OptimizerPairs {
  // Nothing if what was saved lacks the groups, or slots that are wanted.
  static std::optional<OptimizerPairs> find(Matching& matching, EntryId live_id, EntryId saved_id,
                                            const std::vector<LiveParameter>& live);

  const Matching& matching;
  EntryId live_id;
  EntryId saved_id;
  const std::vector<LiveParameter>& live;

  std::vector<SavedParameter> saved{};
  std::vector<EntryId> saved_groups{};
  std::vector<size_t> own_groups{};  // The saved groups that this rank had, in its order.
  bool is_staged = false;            // Whether other ranks had other groups.
  EntryId saved_state = kNoId;
  std::map<std::string, EntryId> unclaimed_slots{};  // Of no saved parameter.

  std::vector<size_t> partner{};        // For each live parameter, the saved one.
  std::vector<size_t> group_partner{};  // For each live group, the saved one.
  bool falls_back = false;              // To the parameters that are `optional`.

  const std::string& key() const { return matching.live.key(live_id); }
  const Vertex& vertex() const { return matching.live.vertex(live_id); }
  // Then it judges its options, and gets tensors of its own.
  bool loads_itself() const { return vertex().is_receiver(); }
  const Vertex& live_part(std::string_view name) const {
    return matching.live.graph().vertices[vertex().child(name)];
  }
  std::string group_key(size_t group) const;

  // The next five are of a live parameter.
  std::string slots_key(size_t parameter) const;
  const VertexTraits& traits_of(size_t parameter) const {
    return matching.live.graph().vertices[live[parameter].vertex].traits;
  }
  // Once it is restored.
  const Shape& shape_of(size_t parameter) const;
  // What the checkpoint has of the parameter itself, or kNoId.
  EntryId saved_value(size_t parameter) const;
  // kNoId if there are none.
  EntryId saved_slots(size_t parameter) const {
    return partner[parameter] == kUnpaired ? kNoId : saved[partner[parameter]].slots;
  }
};

}  // namespace torchcairn
