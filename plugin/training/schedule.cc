#include "training/schedule.h"

#include <regex>

#include "base/text.h"
#include "training/settings.h"

namespace torchcairn {
namespace {

// By whole words, as in "eval/accuracy" and "testF1", and not in "value_loss" or "latest_loss".
MetricName kind_of_name(const std::string& metric) {
  const auto has = [&](std::string_view words) {
    return std::regex_search(metric, std::regex(formatted("(^|[^A-Za-z])({})($|[^a-z])", words)));
  };
  if (has("[Vv]al|[Vv]alid|[Vv]alidation|[Ee]val|[Tt]est|[Dd]ev")) return MetricName::kEvaluation;
  if (has("[Tt]rain|[Tt]raining")) return MetricName::kTraining;
  return metric == "loss" ? MetricName::kLoss : MetricName::kOther;
}

}  // namespace

Schedule::Schedule(const ManagerOptions& options, std::string run)
    : options_(options), run_(std::move(run)), metric_name_(kind_of_name(options.metric)) {
  const std::vector<int> signals = signals_to_save_on(options);
  if (!signals.empty() && !run_.empty()) signals_ = std::make_unique<SignalWatch>(signals);
  if (options.overhead) pace_.emplace(*options.overhead);
}

bool Schedule::is_step_due(int64_t step, int64_t last) const {
  const std::optional<int64_t> every = options_.every_steps;
  if (!every) return !options_.every_seconds && !pace_;
  return step % *every == 0 ||
         step / *every > last / *every;  // A multiple that is passed over counts.
}

bool Schedule::always_agrees() const {
  const bool has_ranks = options_.save.group && options_.save.group->size() > 1;
  return options_.every_seconds || signals_ ||
         (has_ranks && options_.keep_best && (options_.every_steps || pace_));
}

bool Schedule::is_due(const Position& position, bool wanted, const CostLog& costs,
                      const std::function<bool()>& is_busy) {
  if (!needs_agreement()) {
    if (pace_) pace_->skip_call();
    return wanted;
  }
  const Stopwatch check;
  // A round that fails takes its operation with it.
  GroupOperation rounds = rounds_
                              ? *std::exchange(rounds_, std::nullopt)
                              : GroupOperation(options_.save.group, "check", options_.save.timeout);
  rounds.set_topic(formatted("check at {} of {}", position.to_string(), run_));
  int64_t signal = 0;
  const auto offer = [&] {
    return Value::list(
        {signals_ ? signals_->fired() : 0, pace_ ? pace_->offer(costs, is_busy()) : Value()});
  };
  const auto take = [&](int, const Value& own) {
    signal = std::max(signal, own.as_list().at(0).as_int());
    if (pace_) pace_->take(own.as_list().at(1));
  };
  const auto decide = [&] {
    const bool is_time = options_.every_seconds && since_save_.seconds() >= *options_.every_seconds;
    return Value::list({wanted || is_time, signal, pace_ ? pace_->decide(costs) : Value()});
  };
  const auto verdict = rounds.exchange<Value, Value>(
      Round::kRecurring, {.offer = offer, .take = take, .decide = decide});
  rounds_ = std::move(rounds);
  if (!is_stopping()) stop_signal_ = static_cast<int>(verdict.as_list()[1].as_int());
  const bool is_affordable =
      pace_ && pace_->follow(verdict.as_list().at(2), always_agrees() ? 0 : check.seconds());
  return verdict.as_list()[0].as_bool() || is_affordable || is_stopping();
}

bool Schedule::takes_metric_for_evaluation(int64_t step) const {
  if (!options_.keep_best || metric_name_ == MetricName::kTraining) return false;
  // Steps may count tokens, so a gap between the calls says nothing of a plain loss.
  const bool skips_steps = metric_name_ == MetricName::kOther && step - last_call_ > 1;
  return metric_name_ == MetricName::kEvaluation || skips_steps ||
         calls_with_metric_ < kCallsOfEveryStep;
}

void Schedule::note_call(int64_t step, bool has_metric) {
  calls_with_metric_ = has_metric ? calls_with_metric_ + 1 : 0;
  last_call_ = step;
}

void Schedule::note_restore(int64_t step, bool step_has_metric) {
  restart_clock();
  last_call_ = step;
  if (!step_has_metric) calls_with_metric_ = 0;
}

bool Schedule::should_stop() const {
  program_knows_ = true;
  return is_stopping();
}

std::optional<int> Schedule::take_exit_code() {
  constexpr int kAsShellsSayIt = 128;
  if (!is_stopping() || program_knows_.exchange(true)) return std::nullopt;
  return kAsShellsSayIt + stop_signal_;
}

void Schedule::finish_rounds() {
  if (rounds_) std::exchange(rounds_, std::nullopt)->finish();
}

void Schedule::release_signals() {
  if (signals_ && !is_stopping()) {
    stop_signal_ = signals_->fired();
    if (is_stopping()) program_knows_ = false;  // Whenever it asked, the answer was no.
  }
  signals_.reset();
}

}  // namespace torchcairn
