#pragma once

#include "checkpoint/live_state.h"
#include "group/operation.h"
#include "storage/location.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Whoever records the save as a step of a run, or as a copy of one.
class StepRecorder {
 public:
  virtual ~StepRecorder() = default;

  // These run on rank 0, in this order, around the commit. What they throw fails the save.
  virtual StepRecord make_record(const std::string& save_id) = 0;
  virtual void check_replaceable(const std::string& /*save_id*/) {}
  // Says whether there is more to do, once the ranks have their answer.
  virtual bool after_commit() { return false; }

  // On every rank: before it writes its files, and with the operation if there is more to do.
  virtual void before_writing() {}
  virtual void follow_up(GroupOperation /*operation*/) {}
};

struct SaveRequest {
  std::string path;
  // Called on the saving thread. Under a group, what it throws is raised on every rank.
  std::function<LiveState()> describe;
  SaveOptions options{};

  std::shared_ptr<StepRecorder> recorder{};
  bool reuse = false;
  std::optional<Location> previous{};  // The checkpoint to reuse files of.
};

}  // namespace torchcairn
