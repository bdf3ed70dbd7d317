// The state of matching one optimizer. Slots follow their parameter, and options follow their
// group's parameters.
#pragma once

#include "base/text.h"
#include "match/matcher.h"

namespace torchcairn {

class OptimizerMatcher {
 public:
  OptimizerMatcher(Matcher& matcher, EntryId live, EntryId saved)
      : matcher_(matcher),
        saved_(matcher.saved_),
        results_(matcher.match_.results),
        live_id_(live),
        saved_id_(saved),
        key_(matcher.live_entries_[live].key),
        live_(matcher.parameters_.at(matcher.live_entries_[live].vertex)),
        loads_itself_(matcher.live_vertex(live).is_receiver()),
        partner_(live_.size(), kUnpaired) {}

  void run();

 private:
  static constexpr size_t kUnpaired = SIZE_MAX;

  struct SavedParameter {
    Value name;
    size_t group = 0;
    EntryId slots = kNoId;
    bool paired = false;
  };

  static bool is_named(const Value& name) { return name.kind() == Value::Kind::kString; }

  void fail(const std::string& key, std::string reason) {
    matcher_.mismatch(key, std::move(reason));
    failed_ = true;
  }

  const VertexTraits& traits_of(size_t live) const {
    return matcher_.live_.vertices[live_[live].vertex].traits;
  }

  std::string slots_key(size_t live) const {
    return join_keys(key_, "state." + parameter_segment(live_[live].name));
  }

  std::string group_key(size_t group) const {
    return join_keys(key_, formatted("param_groups.{}", group));
  }

  const Vertex& live_group(size_t group) const {
    return matcher_.live_.vertices[live_groups().children[group].child];
  }

  const Vertex& live_groups() const {
    return matcher_.live_.vertices[matcher_.live_vertex(live_id_).child("param_groups")];
  }

  bool is_selected(EntryId id) const { return saved_.selected(id) != Selected::kNo; }

  bool takes_all_slots() const {
    return saved_state_ != kNoId && saved_.selected(saved_state_) == Selected::kWholly;
  }

  // optimizer_pairing.cc
  bool read_saved_parameters();
  void pair(size_t live, size_t saved);
  void pair_by_key();
  // Two parameters that both have keys, and different ones, are never paired.
  void pair_by_position();
  void pair_fallbacks();
  void pair_groups();
  bool is_in_saved_order() const;

  // optimizer_checks.cc
  void check_options(size_t group);
  // The parameter's shape once it is restored.
  const Shape& shape_of(size_t live) const;
  // Of a tensor, composite or not.
  std::optional<Shape> saved_shape(EntryId id) const;
  // What the checkpoint has of the live parameter itself, or kNoId.
  EntryId saved_parameter(size_t live) const;
  // Whether a slot of this saved shape must have its parameter's. Optimizers from elsewhere use
  // the usual names for moments of low rank too.
  bool is_elementwise(const std::string& name, const Shape& shape, size_t live) const;
  void check_slots();

  // optimizer_positions.cc
  // The first saved entry from `top` down that `is_positional`, apart from slots and options.
  EntryId find_positional(EntryId top, const std::function<bool(EntryId)>& is_positional) const;
  bool are_groups_moved() const;
  bool are_groups_in_order() const;
  void check_own_positions();
  void check_positions_of_schedulers();

  // optimizer_results.cc
  // For a subtree whose live twin has the key `live_key`, and whose tensors it reuses.
  Extractor::PlaceTensor placer(EntryId top, std::string live_key, size_t parameter);
  VertexId extract(EntryId top, std::string live_key, size_t parameter);
  // `twin`, if it can stand for the new tensor that `read` would make.
  TensorId reusable(TensorId twin, const TensorRead& read) const;
  TensorRead new_slot(EntryId id, size_t parameter, std::string_view name) const;
  void extract_the_rest(VertexId result);
  VertexId extract_options();
  VertexId extract_slots();
  // Says whether the live dict of slots can stay as it is, with each of its tensors filled.
  bool fills_slots(EntryId saved, const Vertex& live, size_t parameter);
  // Some optimizers keep state that belongs to no parameter. An empty dict clears the live one.
  void extract_unowned(VertexId state);
  void report_missing(const std::string& key);

  Matcher& matcher_;
  SavedView& saved_;
  Graph& results_;
  EntryId live_id_;
  EntryId saved_id_;
  const std::string& key_;
  const std::vector<LiveParameter>& live_;
  const bool loads_itself_;  // Then it judges its options, and gets tensors of its own.

  std::vector<SavedParameter> parameters_;
  std::vector<EntryId> saved_groups_;
  std::vector<size_t> own_groups_;  // The saved groups that this rank had, in its order.
  bool is_staged_ = false;          // Whether other ranks had other groups.
  EntryId saved_state_ = kNoId;
  std::map<std::string, EntryId> unclaimed_slots_;

  std::vector<size_t> partner_;        // For each live parameter, the saved one.
  std::vector<size_t> group_partner_;  // For each live group, the saved one.
  std::vector<bool> misfits_;
  bool falls_back_ = false;
  bool failed_ = false;
};

}  // namespace torchcairn
