#pragma once

#include "checkpoint/save_target.h"
#include "manager/history_guard.h"
#include "manager/pruner.h"

namespace torchcairn {

// A run's part in the save of one step: the HistoryGuard's checks around the commit, then the
// pruning.
class StepCommit final : public StepRecorder {
 public:
  // With `waits_for_room`, the earlier pruning ends before this save's files are written, so that a
  // disk never has to hold more than retention asks for and one more step.
  StepCommit(std::shared_ptr<HistoryGuard> guard, std::shared_ptr<Pruner> pruner, StepRecord record,
             std::optional<Position> parent, bool waits_for_room, bool prunes = true)
      : guard_(std::move(guard)),
        pruner_(std::move(pruner)),
        record_(std::move(record)),
        parent_(parent),
        waits_for_room_(waits_for_room),
        prunes_(prunes) {}

  void before_writing() override {
    if (waits_for_room_) pruner_->wait();
  }
  StepRecord make_record(const std::string& save_id) override {
    StepRecord record = guard_->complete(record_, save_id, parent_);
    if (!prunes_) record.expired.clear();
    return record;
  }
  void check_replaceable(const std::string& save_id) override {
    guard_->check_known(position(), save_id);
  }
  bool after_commit() override {
    if (prunes_) expired_ = guard_->expired_after_commit(position());
    return !expired_.empty();
  }
  void follow_up(GroupOperation operation) override {
    pruner_->start(std::move(operation), std::move(expired_));
  }

 private:
  Position position() const { return {record_.step, record_.recovery}; }

  std::shared_ptr<HistoryGuard> guard_;
  std::shared_ptr<Pruner> pruner_;
  StepRecord record_;
  std::optional<Position> parent_;
  bool waits_for_room_;
  bool prunes_;
  std::vector<HistoryEntry> expired_;
};

}  // namespace torchcairn
