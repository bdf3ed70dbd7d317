// The last step that was passed to a manager when no save was due, or that was reported in a loop.
// It can still be saved for as long as the state stays that step's on every rank.
#pragma once

#include "format/summary.h"
#include "group/operation.h"
#include "training/state_watch.h"

namespace torchcairn {

class UnsavedStep {
 public:
  // Why the step cannot be saved any more, if there is a reason.
  using Obstacle = std::optional<std::string>;

  // Marks the moment in `watch`. Nothing if that fails.
  static std::optional<UnsavedStep> note(StepRecord record, StateWatch& watch);
  // The obstacle of the lowest rank that has one.
  static Obstacle first_obstacle(GroupOperation& meeting, const Obstacle& own);

  const StepRecord& record() const { return record_; }
  // False in a child that was forked since.
  bool is_of_this_process() const;
  // Sees whether the state is still that of the moment. It throws no CheckpointError.
  void check(const std::function<LiveState()>& describe, StateWatch& watch);
  const Obstacle& obstacle() const { return obstacle_; }

 private:
  explicit UnsavedStep(StepRecord record);

  StepRecord record_;
  int process_;
  Obstacle obstacle_ = "its state was out of reach";
};

}  // namespace torchcairn
