#pragma once

#include "training/manager_core.h"

namespace torchcairn {

// The loop that resumes first and saves after each epoch. It tells an adapter what to do next,
// since only the adapter can describe the state. Hold the manager's turn for each call.
class EpochLoop {
 public:
  enum class Action : uint8_t {
    kRestore,  // The furthest checkpoint, with the options of the last restore that succeeded.
    kSave,     // Call ManagerCore::save(), in the same turn.
    kRunEpoch,
    kEnd,
  };

  // Without a count it has no end. The manager must outlive it.
  EpochLoop(ManagerCore& manager, std::optional<int64_t> count, std::string name)
      : manager_(manager), count_(count), name_(std::move(name)) {}

  Action next();
  // The one to run.
  int64_t epoch() const { return epoch_; }
  // Call it however the loop has ended.
  void leave();

 private:
  enum class Stage : uint8_t { kNew, kEntering, kBetweenEpochs, kInEpoch };

  ManagerCore& manager_;
  std::optional<int64_t> count_;
  std::string name_;
  Stage stage_ = Stage::kNew;
  int64_t epoch_ = 0;
};

}  // namespace torchcairn
