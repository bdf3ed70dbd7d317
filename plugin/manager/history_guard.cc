#include "manager/history_guard.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "manager/rollbacks.h"
#include "torchcairn/errors.h"

namespace torchcairn {

HistoryGuard::HistoryGuard(Location directory, ManagerOptions options)
    : directory_(std::move(directory)), options_(std::move(options)) {
  options_.save = {};
}

void HistoryGuard::accept(History history) {
  first_own_sequence_.reset();
  remember(std::move(history));
}

void HistoryGuard::remember(History history) {
  history_ = std::move(history);
  known_commits_.clear();
  for (const HistoryEntry& entry : history_.entries()) known_commits_.insert(entry.commit_name());
}

void HistoryGuard::check_known(const Position& position, const std::string& save_id) const {
  if (known_commits_.contains(commit_name(position, save_id))) return;
  throw ConflictError(
      formatted("another writer has committed {} to {}, such as another life of this job. Stop one "
                "of the two. To continue from the furthest step, call restore()",
                position.to_string(), directory_.quoted()));
}

void HistoryGuard::look_again() {
  History found = History::scan(directory_, &history_);
  for (const HistoryEntry& entry : found.entries()) {
    if (entry.readable) check_known(entry.position, entry.summary.save_id);
  }
  remember(std::move(found));
}

StepRecord HistoryGuard::complete(StepRecord record, const std::string& save_id,
                                  std::optional<Position> parent) {
  look_again();
  // A save that was reported as failed may have committed. The state continues that one too.
  const HistoryEntry* latest = history_.latest();
  const Position position{record.step, record.recovery};
  if (latest != nullptr && first_own_sequence_ && latest->record.sequence >= first_own_sequence_ &&
      latest->position < position) {
    parent = latest->position;
  }
  for (const HistoryEntry& entry : history_.entries())
    record.sequence = std::max(record.sequence, entry.record.sequence);
  ++record.sequence;
  if (!first_own_sequence_) first_own_sequence_ = record.sequence;
  if (const HistoryEntry* entry = parent ? history_.find(*parent) : nullptr)
    record.run_id = entry->record.run_id;
  if (record.run_id.empty()) record.run_id = random_hex(16);

  const Ranking ranking = history_.ranking(options_.metric, options_.mode);
  record.metric = ranking.metric;
  record.maximize = ranking.mode == MetricMode::kMax;
  std::vector<const HistoryEntry*> counting = record_rollbacks(history_, parent, record);
  const HistoryEntry own{.position = position, .record = record};
  counting.push_back(&own);
  std::vector<double> metrics;
  for (const HistoryEntry* entry : counting) {
    if (const auto metric = entry->metric(ranking.metric)) metrics.push_back(*metric);
  }
  if (!metrics.empty())
    record.best_metric = record.maximize ? std::ranges::max(metrics) : std::ranges::min(metrics);

  known_commits_.insert(commit_name(position, save_id));
  history_.forget({&own, 1});
  return record;
}

std::vector<HistoryEntry> HistoryGuard::expired_after_commit(const Position& committed) {
  try {
    look_again();
  } catch (const ConflictError& error) {
    throw ConflictError(
        formatted("{} was written, but {}", committed.to_string(), error.message()));
  } catch (const CheckpointError& error) {
    log_warning(formatted("old steps remain: {}", error.message()));
    return {};
  }
  // Were the new checkpoint gone or damaged, its rollback would be too.
  const HistoryEntry* latest = history_.latest();
  return take_expired([&](const auto&) { return latest->position == committed; });
}

std::vector<HistoryEntry> HistoryGuard::expired_before(const Position& restored) {
  try {
    look_again();
    // Its writer may have been killed before it made the commit durable.
    directory_.fs().sync_directory((directory_ / restored.directory_name()).path());
  } catch (const CheckpointError& error) {
    log_warning(formatted("old steps remain: {}", error.message()));
    return {};
  }
  const HistoryEntry* found = history_.find(restored);
  const StepRecord record = found == nullptr ? StepRecord() : found->record;
  return take_expired([&](const HistoryEntry& entry) {
    const bool is_behind = entry.position < restored ||
                           std::ranges::count(record.rolled_back, entry.commit_name()) > 0;
    return is_behind && entry.summary.record && entry.record.run_id == record.run_id &&
           entry.record.sequence < record.sequence;
  });
}

std::vector<HistoryEntry> HistoryGuard::take_expired(
    const std::function<bool(const HistoryEntry&)>& may_go) {
  std::vector<HistoryEntry> expired;
  if (history_.latest() == nullptr) return expired;
  for (const HistoryEntry* entry : history_.expired(options_)) {
    if (may_go(*entry)) expired.push_back(*entry);
  }
  history_.forget(expired);
  return expired;
}

}  // namespace torchcairn
