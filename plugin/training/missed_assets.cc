#include "training/missed_assets.h"

#include <utility>

#include "base/language.h"
#include "base/text.h"
#include "group/operation.h"
#include "torchcairn/errors.h"

namespace torchcairn {

bool MissedAssets::agree(int64_t step, const SaveOptions& options) {
  postponed_step_.reset();
  GroupOperation meeting(options.group, formatted("check of the assets of step {}", step),
                         options.timeout);
  const auto reasons = meeting.exchange<Value, Value>(
      Round::kLast,
      {.offer = [] { return Value(); },
       .take = [](int, const Value&) {},
       .decide = [&] { return reasons_.empty() ? Value() : Value(join_first(reasons_, 3)); }});
  if (reasons.is_none()) return false;
  agreed_ = formatted(
      "step {} was saved, but without all the assets of an earlier call for it that was not due: "
      "{}. "
      "Such a call's assets are read only when the step is saved. To add what is missing, pass it "
      "to a save of that step with {}, on a manager that is open and at that step",
      step, reasons.as_string(), flag_text("force", true));
  return true;
}

void MissedAssets::confirm() {
  const std::scoped_lock lock(mutex_);
  confirmed_ = std::move(agreed_);
}

void MissedAssets::raise() {
  const std::scoped_lock lock(mutex_);
  if (!confirmed_.empty()) throw InvalidArgumentError(std::exchange(confirmed_, ""));
}

}  // namespace torchcairn
