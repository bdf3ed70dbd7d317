#pragma once

#include <set>

#include "manager/history.h"

namespace torchcairn {

// What the writer of a run, on rank 0, has to be sure of before it commits or deletes. It knows the
// commits that it has seen on opening or restoring, and its own. Any other is a ConflictError.
//
// For one thread at a time. Each method that looks at the directory throws what History::scan()
// does.
class HistoryGuard {
 public:
  HistoryGuard(Location directory, ManagerOptions options);

  // Takes the run as it is, on opening or restoring it.
  void accept(History history);

  // For a manager without nodes: its first commit ends the branch that is on them.
  void abandon_nodes_on_commit() { abandons_nodes_ = true; }

  // Adds what depends on the other checkpoints: the sequence, the rollbacks, what expires and the
  // best metric. `parent` is the checkpoint that the state continues.
  StepRecord complete(StepRecord record, const std::string& save_id,
                      std::optional<Position> parent);
  void check_known(const Position& position, const std::string& save_id) const;

  // What retention lets go. If the directory cannot be read, that is nothing, with a warning.
  std::vector<HistoryEntry> expired_after_commit(const Position& committed);
  // Of those, the ones that were committed to this very directory before the restored checkpoint
  // was. It throws no conflict.
  std::vector<HistoryEntry> expired_before(const Position& restored);

  // Warns if a checkpoint that was made elsewhere has rolled back over steps beyond it.
  void warn_of_foreign_rollback(const Position& restored) const;

 private:
  void remember(History history);
  void look_again();
  std::vector<HistoryEntry> take_expired(const std::function<bool(const HistoryEntry&)>& may_go);

  Location directory_;
  std::string directory_hash_;
  ManagerOptions options_;
  History history_;
  std::set<std::string> known_commits_;
  std::optional<uint64_t> first_own_sequence_;  // Since accept().
  bool abandons_nodes_ = false;
};

}  // namespace torchcairn
