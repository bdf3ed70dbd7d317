#include "manager/keeper.h"

#include <algorithm>

#include "base/log.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "format/commit.h"
#include "torchcairn/errors.h"

namespace torchcairn {

Keeper::Keeper(Location directory, ManagerOptions options)
    : directory_(std::move(directory)), options_(std::move(options)) {
  options_.save = {};
}

StepRecord Keeper::complete(StepRecord record, const std::optional<Position>& rolled_back_to) {
  history_ = History::scan(directory_, &history_);
  const HistoryEntry* latest = history_.latest();
  const Ranking ranking = history_.ranking(options_.metric, options_.mode);
  record.sequence = latest == nullptr ? 1 : latest->record.sequence + 1;
  record.metric = ranking.metric;
  record.maximize = ranking.mode == MetricMode::kMax;
  std::vector<double> metrics;
  if (const auto own = HistoryEntry{.position = {}, .record = record}.metric(ranking.metric))
    metrics.push_back(*own);
  for (const HistoryEntry& entry : history_.entries()) {
    if (!entry.readable) continue;
    const bool superseded = rolled_back_to
                                ? entry.position > *rolled_back_to ||
                                      (entry.superseded && entry.position != *rolled_back_to)
                                : entry.superseded;
    if (superseded) record.superseded.push_back(entry.record.sequence);
    if (const auto metric = entry.metric(ranking.metric); metric && !superseded)
      metrics.push_back(*metric);
  }
  if (!metrics.empty())
    record.best_metric = record.maximize ? std::ranges::max(metrics) : std::ranges::min(metrics);
  history_.forget({record.step, record.recovery});
  return record;
}

void Keeper::prune() {
  try {
    history_ = History::scan(directory_, &history_);
    for (const HistoryEntry* entry : history_.expired(options_)) remove(*entry);
  } catch (const CheckpointError& error) {
    log_warning(cat("old steps remain: ", error.message()));
  }
}

void Keeper::remove(const HistoryEntry& entry) const {
  const Location step = directory_ / entry.position.directory_name();
  const Stopwatch stopwatch;
  try {
    delete_checkpoint(step);
    log_info(cat("pruned ", step.path(), ": ", size_text(entry.summary.tensor_bytes), " in ",
                 seconds_text(stopwatch.seconds())));
  } catch (const StorageError& error) {
    log_warning(cat("could not prune ", entry.position.to_string(), ": ", error.message()));
  }
}

}  // namespace torchcairn
