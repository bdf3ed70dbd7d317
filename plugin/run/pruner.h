#pragma once

#include <mutex>

#include "group/operation.h"
#include "run/step.h"

namespace torchcairn {

// Deletes a run's checkpoints in the background. Rank 0 does the work and the others follow it, so
// that all ranks see the same steps once they have waited. Thread-safe.
class Pruner : public std::enable_shared_from_this<Pruner> {
 public:
  // `afterwards` runs on rank 0, at the end of each pruning.
  Pruner(Location directory, std::function<void()> afterwards)
      : directory_(std::move(directory)), afterwards_(std::move(afterwards)) {}

  // On every rank; only rank 0 has `expired`. A deletion that fails is logged, and the next pruning
  // finishes it.
  void start(GroupOperation operation, std::vector<Step> expired);
  bool has_unfinished() const;

  // For all that has been started.
  void wait() const;
  // Only if that could touch a new checkpoint at `position`.
  void wait_if_near(const Position& position) const;

 private:
  void prune(std::vector<Step> expired);
  // Says whether the step is gone.
  bool prune_one(const Step& step, size_t threads);

  Location directory_;
  std::function<void()> afterwards_;
  mutable std::mutex mutex_;
  std::shared_ptr<Task> task_;
  std::optional<Position> furthest_;
  std::vector<Step> unfinished_;  // Without manifests, so that no listing finds them.
};

}  // namespace torchcairn
