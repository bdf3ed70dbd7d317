#pragma once

#include "match/reads.h"

namespace torchcairn {

// Builds what the live objects are handed once the tensors are read, and puts that in order.
class Results {
 public:
  Results(const LiveView& live, SavedView& saved, Ledger& ledger, Reads& reads, Match& match);
  Results(const Results&) = delete;
  Results& operator=(const Results&) = delete;

  Graph& graph() { return match_.results; }
  Extractor& extractor() { return extractor_; }

  // A live object inside a receiver is restored by itself, and the receiver gets it back.
  void keep_object(EntryId live, EntryId saved);
  // All that was saved for a live entry, or kNoId if there is nothing. `saved` may be kNoId.
  VertexId extract_for(EntryId live, EntryId saved);
  // Adds a saved entry to the result of a receiver, under its own name.
  void extract_into(VertexId result, EntryId saved);

  // Completes the result for a live entry, which may be kNoId, with the live children that the
  // selection leaves out.
  void keep_unselected(EntryId live, VertexId result);
  void keep_if_unselected(EntryId child, VertexId parent_result);
  // Reports a mismatch if a saved leaf would replace a live container with an excluded child.
  bool spares_unselected(EntryId live, const Vertex& saved);

  // An object with several keys gets only the first result.
  void deliver(EntryId live, VertexId result);
  // Beside whatever else the object gets.
  void deliver_attributes(EntryId live, Value attributes);
  bool is_delivered(EntryId live) const { return delivered_[live_.entry(live).vertex]; }

  void finish(const OptimizerParameters& parameters);

 private:
  VertexId extract_whole_or_flat(EntryId live, EntryId saved);
  Extractor::Treatment treatment_of(EntryId saved) const;
  void find_tensor_keys(const OptimizerParameters& parameters);
  void order_deliveries();

  const LiveView& live_;
  SavedView& saved_;
  Ledger& ledger_;
  Match& match_;
  Extractor extractor_;
  Extractor::PlaceTensor place_for_receiver_;

  const Vertex* receiver_ = nullptr;        // While its result is extracted.
  std::unordered_set<EntryId> kept_saved_;  // Whose live twins stay.
  std::unordered_set<EntryId> kept_live_;   // Those twins.
  std::vector<bool> delivered_;             // For each live vertex.
  std::vector<EntryId> delivered_entries_;  // Parallel to the deliveries.
};

}  // namespace torchcairn
