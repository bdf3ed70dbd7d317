#include "training/pace.h"

namespace torchcairn {

// Returns [the last stall, the seconds in checks, whether a save would wait].
Value Pace::offer(const CostLog& costs, bool is_busy) const {
  const std::optional<CostLog::Stall> stall = costs.last_stall();
  return Value::list({stall ? stall->seconds : 0.0, seconds_in_checks_, is_busy});
}

void Pace::take(const Value& offer) {
  const Value::List& parts = offer.as_list();
  offers_ = {std::max(offers_.longest_stall, parts.at(0).as_double()),
             std::min(offers_.quickest_checks, parts.at(1).as_double()),
             offers_.is_any_busy || parts.at(2).as_bool()};
}

// Returns [whether a save is due, how many calls to skip].
Value Pace::decide(const CostLog& costs) {
  // Steps may turn slow at any time, and then no call could tell.
  constexpr double kMostSkipped = 64;
  const auto [stall, checks, is_busy] = std::exchange(offers_, {});
  const std::optional<CostLog::Stall> last = costs.last_stall();
  const double one_check = checks / static_cast<double>(std::max<int64_t>(checks_, 1));
  // Checks alone must not use up the share, or no save would ever be due.
  const double spent = stall + std::min(checks + one_check, stall);
  const double seconds_left = last ? spent / overhead_ - last->seconds_ago : 0;
  if (seconds_left <= 0 && !is_busy) return Value::list({true, int64_t{0}});
  const double pause = std::max(seconds_left, one_check / overhead_) + one_check / overhead_;
  const double seconds_per_call = since_check_.seconds() / static_cast<double>(calls_per_check_);
  return Value::list(
      {false, static_cast<int64_t>(std::min(pause / seconds_per_call, kMostSkipped))});
}

bool Pace::follow(const Value& decision, double seconds) {
  const bool is_due = decision.as_list().at(0).as_bool();
  calls_to_skip_ = decision.as_list().at(1).as_int();
  calls_per_check_ = calls_to_skip_ + 1;
  checks_ = is_due ? 0 : checks_ + 1;
  seconds_in_checks_ = is_due ? 0 : seconds_in_checks_ + seconds;
  since_check_ = {};
  return is_due;
}

}  // namespace torchcairn
