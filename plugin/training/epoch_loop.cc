#include "training/epoch_loop.h"

namespace torchcairn {

EpochLoop::Action EpochLoop::next() {
  if (stage_ == Stage::kNew) {
    stage_ = Stage::kEntering;
    if (manager_.needs_first_restore()) return Action::kRestore;
  }
  if (stage_ == Stage::kEntering) {
    const bool restores_again = manager_.loops_.enter(name_);
    stage_ = Stage::kBetweenEpochs;
    if (restores_again) return Action::kRestore;
  }
  if (stage_ == Stage::kInEpoch) {
    stage_ = Stage::kBetweenEpochs;
    if (manager_.finish_round(epoch_ + 1 == count_)) return Action::kSave;
  }
  const std::optional<int64_t> epoch = manager_.next_round(count_);
  if (!epoch) return Action::kEnd;
  stage_ = Stage::kInEpoch;
  epoch_ = *epoch;
  return Action::kRunEpoch;
}

void EpochLoop::leave() {
  if (std::exchange(stage_, Stage::kNew) > Stage::kEntering) manager_.leave_loop();
}

}  // namespace torchcairn
