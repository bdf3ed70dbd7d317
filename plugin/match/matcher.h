// The state of one call of match(), shared by match.cc, objects.cc and optimizer_results.cc.
#pragma once

#include <unordered_set>

#include "graph/saved_view.h"
#include "match/rank_choice.h"

namespace torchcairn {

class Matcher {
 public:
  Matcher(const Graph& saved, const Graph& live, const OptimizerParameters& parameters,
          const MatchOptions& options);

  Match run() &&;

 private:
  friend class OptimizerMatcher;

  // What a live tensor is filled from.
  struct Fill {
    EntryId source = kNoId;
    TensorId read = kNoId;
    bool conflicting = false;
  };

  const Vertex& live_vertex(EntryId id) const { return live_.vertices[live_entries_[id].vertex]; }
  // The live tensor with this key, or kNoId.
  TensorId live_tensor(std::string_view key);
  EntryId find_live(std::string_view key);
  Selected live_selected(std::string_view key) const;
  // Never partly for a leaf.
  Selected live_selected(EntryId id) const;

  // Nothing under the live key is restored, or counts as missing or unused.
  void leave_alone(const std::string& key);
  bool is_left_alone(std::string_view key) const;
  void leave_alone_what_cannot_be_had();
  Renames renames_by_name(const Graph& saved) const;

  // Both say whether the entry's children are taken care of.
  bool visit(EntryId id);
  bool visit_inside_receiver(EntryId id);
  bool may_go_without(EntryId id) const;
  bool is_matched_as_optimizer(EntryId id, EntryId saved) const;
  bool is_foreign_scheduler(EntryId id, EntryId saved);
  bool meets_conditions(EntryId id, EntryId saved);
  void warn_of_lost_differences() const;
  void check_attributes(EntryId id, EntryId saved);
  void match_tensor_attributes(EntryId id, EntryId saved);
  bool fits_composite(EntryId id, EntryId saved);
  void match_extras(EntryId id, EntryId saved);
  Extractor::Treatment treatment_of(EntryId saved);
  // kNoId unless the selection leaves out something below the live key.
  EntryId find_partly_selected(const std::string& key);
  // Completes the result for a live entry, which may be kNoId, with the live children that the
  // selection leaves out.
  void keep_unselected(EntryId id, VertexId result);
  // Reports a mismatch if a saved leaf would replace a live container with an excluded child.
  bool spares_unselected(EntryId id, const Vertex& saved);
  void keep_if_unselected(EntryId child, VertexId parent_result);
  void warn_of_another_class(EntryId id, EntryId saved) const;
  bool is_arranged_otherwise(const Vertex& live, const Vertex& saved) const;
  void find_tensor_keys();
  void order_deliveries();
  bool is_in_module(EntryId id) const;
  bool is_plain(VertexId id, size_t depth = 0);
  bool is_replaced_whole(EntryId id, EntryId saved);
  void match_tensor(EntryId id, EntryId saved);
  void match_whole(EntryId id, EntryId saved);
  void match_optimizer(EntryId id);
  bool conflicts_with_other_key(EntryId id, EntryId saved);
  VertexId extract_for(EntryId id, EntryId saved);
  void finish_tensors();
  void finish_unused();
  void pass_over_transient_buffers();
  void find_idle_exclusions();

  // Whether memory that the live tensor is given has the saved order, rather than its own.
  bool is_allocated_as_saved(TensorId live) const;
  TensorId add_read(const TensorRead& read);
  // Reads a saved tensor into a live one, if it fits exactly and nothing else goes there.
  std::optional<TensorId> try_in_place(EntryId saved, TensorId live);
  TensorId place_for_receiver(EntryId saved);
  void mark_used(EntryId saved);
  void mark_all_used(EntryId saved);
  void mismatch(const std::string& key, std::string reason);
  void deliver(EntryId id, VertexId result);

  const Graph& live_;
  const OptimizerParameters& parameters_;
  const MatchOptions& options_;
  Match match_;

  RankChoice ranks_;
  std::set<std::string, std::less<>> left_alone_;
  std::vector<KeyEntry> live_entries_;
  std::unordered_map<std::string_view, EntryId> live_by_key_;
  SavedView saved_;
  Selection live_selection_;
  Extractor extractor_;

  const Vertex* receiver_ = nullptr;  // While its result is extracted.
  std::vector<bool> used_vertices_;
  std::vector<bool> used_tensors_;
  std::vector<Fill> fills_;
  std::vector<EntryId> tensor_entries_;
  std::vector<std::pair<EntryId, EntryId>> whole_entries_;  // Live, and saved or kNoId.
  std::vector<std::pair<EntryId, EntryId>> open_entries_;
  std::vector<EntryId> optimizer_entries_;
  std::vector<EntryId> missing_entries_;
  std::vector<bool> delivered_;
  std::vector<EntryId> delivered_entries_;  // Parallel to the deliveries.
  std::vector<uint8_t> nesting_;            // For each live entry, the receivers around it.
  std::unordered_set<EntryId> kept_;        // Saved entries whose live twins stay.
  std::unordered_map<VertexId, VertexId> whole_sources_;  // The saved vertex for a live one.
  std::map<TensorRead, TensorId> new_tensors_;
  std::unordered_set<TensorId> copied_in_;
  std::unordered_map<VertexId, bool> plain_;
};

}  // namespace torchcairn
