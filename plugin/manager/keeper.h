#pragma once

#include "manager/history.h"

namespace torchcairn {

// Rank 0's duties around a commit. One save at a time uses it.
class Keeper {
 public:
  Keeper(Location directory, ManagerOptions options);

  // Adds what depends on the other steps: the sequence, what is superseded, and the best metric.
  StepRecord complete(StepRecord record, const std::optional<Position>& rolled_back_to);

  // A step that cannot be deleted now is tried again after the next save.
  void prune();

 private:
  void remove(const HistoryEntry& entry) const;

  Location directory_;
  ManagerOptions options_;
  History history_;
};

}  // namespace torchcairn
