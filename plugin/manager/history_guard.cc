#include "manager/history_guard.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "format/hash.h"
#include "manager/branch_record.h"
#include "manager/rollbacks.h"
#include "manager/step_index.h"
#include "torchcairn/errors.h"

namespace torchcairn {

HistoryGuard::HistoryGuard(Location directory, ManagerOptions options)
    : directory_(std::move(directory)),
      directory_hash_(hash_of(directory_.path())),
      options_(std::move(options)) {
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
  try {
    for (const Position& position : history_.refresh(directory_)) {
      const HistoryEntry* entry = history_.find(position);
      if (entry->readable) check_known(position, entry->summary.save_id);
    }
  } catch (const CheckpointError&) {
    // What has not passed the check must be read again.
    std::vector<HistoryEntry> unknown;
    std::ranges::copy_if(
        history_.entries(), std::back_inserter(unknown),
        [&](const HistoryEntry& entry) { return !known_commits_.contains(entry.commit_name()); });
    history_.forget(unknown);
    throw;
  }
  if (known_commits_.size() > 2 * history_.entries().size()) remember(std::exchange(history_, {}));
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
  record.directory_hash = directory_hash_;

  const Ranking ranking = history_.ranking(options_.metric, options_.mode);
  record.metric = ranking.metric;
  record.maximize = ranking.mode == MetricMode::kMax;
  record_rollbacks(history_, parent, record);
  const HistoryEntry own{.position = position, .readable = true, .record = record};
  history_.add(own);
  std::vector<double> metrics;
  for (const HistoryEntry& entry : history_.entries()) {
    if (const auto metric = entry.metric(ranking.metric); metric && entry.counts())
      metrics.push_back(*metric);
  }
  if (!metrics.empty())
    record.best_metric = record.maximize ? std::ranges::max(metrics) : std::ranges::min(metrics);
  for (const HistoryEntry* entry : history_.expired(options_))
    record.expired.push_back(entry->commit_name());

  known_commits_.insert(commit_name(position, save_id));
  history_.forget({&own, 1});
  return record;
}

std::vector<HistoryEntry> HistoryGuard::expired_after_commit(const Position& committed) {
  try {
    look_again();
    if (abandons_nodes_) remove_branch_record(directory_);
    abandons_nodes_ = false;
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
  if (found == nullptr) return {};
  const StepRecord record = found->record;
  // The first release recorded no directory.
  if (!record.directory_hash.empty() && record.directory_hash != directory_hash_) return {};
  // A metric that no step has is probably misspelt, and the best step would go.
  if (options_.keep_best &&
      history_.best(history_.ranking(options_.metric, options_.mode)) == nullptr)
    return {};
  return take_expired([&](const HistoryEntry& entry) {
    const bool is_behind = entry.position < restored ||
                           std::ranges::count(record.rolled_back, entry.commit_name()) > 0;
    return is_behind && entry.summary.record &&
           entry.record.directory_hash == record.directory_hash &&
           entry.record.sequence < record.sequence;
  });
}

void HistoryGuard::warn_of_foreign_rollback(const Position& restored) const {
  const HistoryEntry* found = history_.find(restored);
  if (found == nullptr || found->record.directory_hash == directory_hash_) return;
  const HistoryEntry& furthest = history_.entries().back();
  if (std::ranges::count(found->record.rolled_back, furthest.commit_name()) == 0 ||
      furthest.position < restored)
    return;
  log_warning(
      formatted("{} was saved in another directory, after a rollback there. So all beyond it, up "
                "to {}, does not count, and the next save may prune it. To continue from there "
                "instead, restore that step by its number",
                restored.to_string(), furthest.position.to_string()));
}

std::vector<HistoryEntry> HistoryGuard::take_expired(
    const std::function<bool(const HistoryEntry&)>& may_go) {
  std::vector<HistoryEntry> expired;
  if (history_.latest() == nullptr) return expired;
  for (const HistoryEntry* entry : history_.expired(options_)) {
    if (may_go(*entry)) expired.push_back(*entry);
  }
  history_.forget(expired);
  update_index(directory_, history_, expired.size());
  return expired;
}

}  // namespace torchcairn
