#include "run/retention.h"

#include <cmath>
#include <ranges>
#include <set>

#include "run/bases.h"

namespace torchcairn {
namespace {

constexpr size_t kRecoveriesKept = 2;
// All the steps of a chain may be lost with one bit of its anchor.
constexpr size_t kAnchorsKept = 2;

std::vector<Step> apart_from_bases(const std::vector<Step>& steps, std::set<const Step*> going) {
  const Bases bases(steps);
  for (const Step& step : steps) {
    if (bases.is_orphan(step)) going.insert(&step);
  }
  for (const Step& step : std::views::reverse(steps)) {
    if (!going.contains(&step)) going.erase(bases.of(step));
  }
  std::vector<Step> expired;
  for (const Step* step : going) expired.push_back(*step);
  return expired;
}

}  // namespace

std::vector<Step> expired_steps(const History& history, const ManagerOptions& options,
                                const std::set<std::string>& unsound) {
  const std::vector<Step>& steps = history.entries();
  std::set<const Step*> kept = {last_finite_step(steps)};
  int64_t last = std::max<int64_t>(options.keep_last.value_or(1), 1);
  size_t recoveries = 0;
  size_t anchors = 0;
  bool has_finite = false;
  bool has_metric = false;
  for (const Step& step : std::views::reverse(steps)) {
    if (!step.counts()) continue;
    const bool is_recent = step.position.recovery ? ++recoveries <= kRecoveriesKept : last-- > 0;
    if (is_recent || (!has_finite && !step.diverged)) kept.insert(&step);
    const bool is_anchor = options.deltas && !step.position.recovery &&
                           !step.summary.needs_base() && !unsound.contains(step.summary.save_id);
    if (is_anchor && ++anchors <= kAnchorsKept) kept.insert(&step);
    has_finite |= !step.diverged;
    has_metric |= step.record.metrics.contains(options.metric);
  }
  if (options.keep_best) {
    const std::vector<const Step*> ranked =
        history.ranked_steps(history.ranking(options.metric, options.mode));
    for (const Step* step : ranked | std::views::take(*options.keep_best)) kept.insert(step);
  }

  const bool keeps_all =
      options.keep_best ? !has_metric : !options.keep_last && !options.keep_period;
  const uint64_t sequence = history.latest() == nullptr ? 0 : history.latest()->record.sequence;
  std::set<const Step*> going;
  for (const Step& step : steps) {
    const bool is_periodic = options.keep_period && step.position.step % *options.keep_period == 0;
    if (!step.readable || kept.contains(&step) ||
        (!step.position.recovery && (keeps_all || is_periodic)))
      continue;
    const RunRecord::Superseded* listed = history.record().find(step);
    if (listed == nullptr || sequence >= listed->kept_until) going.insert(&step);
  }
  return apart_from_bases(steps, std::move(going));
}

bool Leaders::admits(const Metrics& metrics) const {
  const auto found = metrics.find(metric_);
  return count_ > 0 && found != metrics.end() && !std::isnan(found->second) &&
         (best_.size() < count_ || found->second * sign_ < best_.back().first);
}

bool Leaders::add(int64_t step, const Metrics& metrics) {
  if (metrics.contains(metric_)) remove(step);
  if (!admits(metrics)) return has(step);
  best_.emplace_back(metrics.at(metric_) * sign_, step);
  std::ranges::sort(best_);
  best_.resize(std::min(best_.size(), count_));
  return true;
}

void Leaders::remove(int64_t step) {
  std::erase_if(best_, [&](const auto& it) { return it.second == step; });
}

bool Leaders::has(int64_t step) const {
  return std::ranges::count(best_ | std::views::values, step) > 0;
}

}  // namespace torchcairn
