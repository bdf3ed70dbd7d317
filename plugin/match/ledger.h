#pragma once

#include "graph/saved_view.h"
#include "match/live_view.h"
#include "match/match.h"

namespace torchcairn {

// Keeps account of what has become of each key, for the status.
class Ledger {
 public:
  Ledger(const LiveView& live, SavedView& saved, const MatchOptions& options, Status& status)
      : live_(live),
        saved_(saved),
        options_(options),
        status_(status),
        used_vertices_(saved.graph().vertices.size()),
        used_tensors_(saved.graph().tensors.size()) {}

  Status& status() { return status_; }

  // A saved entry that is used is not reported as unused.
  void mark_used(EntryId saved);
  void mark_all_used(EntryId saved);
  void mark_restored(EntryId saved);
  void mismatch(const std::string& key, std::string reason) {
    status_.reasons.emplace(key, std::move(reason));
  }
  // A mismatch that accounts for all that was saved there.
  void reject(EntryId live, EntryId saved, std::string reason);

  // Lists what was not used, and tidies the status.
  void finish();
  // Those that name neither a live key nor a saved one. They lack a final dot, as in a selection.
  std::vector<std::string> idle_exclusions() const;

 private:
  void list_unused();
  void pass_over_transient_buffers();
  void warn_of_lost_differences() const;

  const LiveView& live_;
  SavedView& saved_;
  const MatchOptions& options_;
  Status& status_;
  std::vector<bool> used_vertices_;
  std::vector<bool> used_tensors_;
};

}  // namespace torchcairn
