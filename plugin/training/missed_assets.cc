#include "training/missed_assets.h"

#include <utility>

#include "base/language.h"
#include "base/text.h"
#include "group/operation.h"
#include "torchcairn/errors.h"
#include "training/unsaved_step.h"

namespace torchcairn {

std::optional<std::string> MissedAssets::agree(int64_t step, const SaveOptions& options) const {
  GroupOperation meeting(options.group, formatted("check of the assets of step {}", step),
                         options.timeout);
  const UnsavedStep::Obstacle reasons = UnsavedStep::first_obstacle(
      meeting, reasons_.empty() ? std::nullopt : std::optional(join_first(reasons_, 3)));
  if (!reasons) return std::nullopt;
  return formatted(
      "step {} was saved, but without all the assets of an earlier call for it: {}. Such a call's "
      "assets are read when the step is saved. To add what is missing, pass it to a save of that "
      "step with {}, on a manager that is open and at that step",
      step, *reasons, flag_text("force", true));
}

void MissedAssets::confirm(std::string message) {
  const std::scoped_lock lock(mutex_);
  confirmed_ = std::move(message);
}

void MissedAssets::raise() {
  const std::scoped_lock lock(mutex_);
  if (!confirmed_.empty()) throw InvalidArgumentError(std::exchange(confirmed_, ""));
}

}  // namespace torchcairn
