#pragma once

#include <unordered_set>

#include "match/ledger.h"

namespace torchcairn {

// Decides where each saved tensor goes: into a live one, or into a new one.
class Reads {
 public:
  Reads(const LiveView& live, const SavedView& saved, const MatchOptions& options, Ledger& ledger,
        Match& match)
      : live_(live),
        saved_(saved),
        options_(options),
        ledger_(ledger),
        match_(match),
        fills_(live.graph().tensors.size()) {}

  // Each key of a live tensor offers what was saved under it.
  void offer(TensorId live, EntryId saved);
  // The saved entry that the live tensor is filled from, or kNoId.
  EntryId source_of(TensorId live) const { return fills_[live].source; }
  // Whether its keys have offered different values.
  bool is_disputed(TensorId live) const { return fills_[live].is_disputed; }

  // The next four return the read's tensor among the results.
  // Reads what was offered.
  TensorId fill(TensorId live);
  // Reads a saved tensor into a live one, if it fits exactly and nothing else goes there.
  std::optional<TensorId> try_in_place(EntryId saved, TensorId live);
  // A receiver may keep or rearrange what it is given, so it gets tensors of its own.
  TensorId for_receiver(EntryId saved);
  TensorId add(const TensorRead& read);

  // Whether memory that the live tensor is given has the saved order, rather than its own.
  bool is_allocated_as_saved(TensorId live) const;

 private:
  struct Fill {
    EntryId source = kNoId;
    TensorId read = kNoId;
    bool is_disputed = false;
  };

  bool is_in_module(EntryId live) const;

  const LiveView& live_;
  const SavedView& saved_;
  const MatchOptions& options_;
  Ledger& ledger_;
  Match& match_;
  std::vector<Fill> fills_;  // For each live tensor.
  std::map<TensorRead, TensorId> new_tensors_;
  std::unordered_set<TensorId> copied_in_;
};

}  // namespace torchcairn
