#pragma once

#include <mutex>

#include "group/operation.h"
#include "manager/history.h"

namespace torchcairn {

// Deletes a run's checkpoints in the background. Rank 0 does the work and the others follow it, so
// that all ranks see the same steps once they have waited. Thread-safe.
class Pruner {
 public:
  explicit Pruner(Location directory) : directory_(std::move(directory)) {}

  // On every rank; only rank 0 has `expired`. A failure is logged.
  void start(GroupOperation operation, std::vector<HistoryEntry> expired);

  // For all that has been started.
  void wait() const;
  // Only if that could touch a new checkpoint at `position`.
  void wait_if_near(const Position& position) const;

 private:
  Location directory_;
  mutable std::mutex mutex_;
  std::shared_ptr<Task> task_;
  std::optional<Position> furthest_;
};

}  // namespace torchcairn
