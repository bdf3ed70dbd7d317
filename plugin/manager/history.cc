#include "manager/history.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "base/parallel.h"
#include "base/text.h"
#include "format/manifest.h"
#include "format/names.h"
#include "manager/rollbacks.h"

namespace torchcairn {
namespace {

constexpr size_t kRecoveriesKept = 2;
// Another writer continues or replaces one of the furthest checkpoints.
constexpr size_t kAlwaysReadAgain = 32;

}  // namespace

std::optional<HistoryEntry> read_history_entry(const Location& directory,
                                               const Position& position) {
  HistoryEntry entry{position};
  try {
    entry.summary = ManifestReader(directory).summary();
  } catch (const NotFoundError&) {
    return std::nullopt;
  } catch (const CancelledError&) {
    throw;
  } catch (const CorruptionError&) {
    return entry;
  } catch (const CheckpointError& error) {
    entry.failure = error;
    return entry;
  }
  entry.readable = true;
  entry.record = entry.summary.record.value_or(StepRecord());
  // In nested loops, a recovery point's epoch says nothing about its step.
  if (position.recovery && entry.summary.record) entry.position.step = entry.record.step;
  return entry;
}

std::string Position::directory_name() const {
  return recovery ? formatted("recovery-{}-{}", recovery->epoch, recovery->batch)
                  : std::to_string(step);
}

std::optional<Position> Position::of_directory(std::string_view name) {
  const std::vector<std::string_view> parts = split(name, '-');
  Position position{parse_int(parts.back()).value_or(0)};
  if (parts.size() == 3) {
    const int64_t epoch = parse_int(parts[1]).value_or(0);
    position = {epoch - 1, Recovery{epoch, position.step}};
  }
  return position.directory_name() == name ? std::optional(position) : std::nullopt;
}

std::string Position::to_string() const {
  return recovery ? formatted("epoch {}, batch {}", recovery->epoch, recovery->batch)
                  : formatted("step {}", step);
}

std::string commit_name(const Position& position, const std::string& save_id) {
  return formatted("{}/{}", position.directory_name(), save_id);
}

std::optional<double> HistoryEntry::metric(const std::string& name) const {
  const auto found = record.metrics.find(name);
  if (found == record.metrics.end() || std::isnan(found->second)) return std::nullopt;
  return found->second;
}

History History::scan(const Location& directory, const History* earlier) {
  History history = survey(directory, earlier);
  history.check_all_read();
  return history;
}

History History::survey(const Location& directory, const History* earlier) {
  std::map<std::string, const HistoryEntry*> known;
  for (size_t i = 0; earlier != nullptr && i + kAlwaysReadAgain < earlier->entries_.size(); ++i) {
    const HistoryEntry& entry = earlier->entries_[i];
    if (entry.readable) known[entry.position.directory_name()] = &entry;
  }
  History history;
  std::vector<Position> unknown;
  for (const FileInfo& file : directory.list()) {
    const std::optional<Position> position = Position::of_directory(file.name);
    // A link does not count as a directory while its target cannot be reached.
    if (!position || !(file.is_directory || file.is_link)) continue;
    if (known.contains(file.name)) {
      history.entries_.push_back(*known[file.name]);
    } else {
      unknown.push_back(*position);
    }
  }
  std::vector<std::optional<HistoryEntry>> read(unknown.size());
  parallel_for(unknown.size(), directory.requests_at_once(), [&](size_t i, size_t) {
    read[i] = read_history_entry(directory / unknown[i].directory_name(), unknown[i]);
  });
  for (std::optional<HistoryEntry>& entry : read) {
    if (entry) history.entries_.push_back(std::move(*entry));
  }
  std::ranges::sort(history.entries_, {}, &HistoryEntry::position);
  apply_rollbacks(history.entries_);
  return history;
}

History History::survey_if_run(const Location& location) {
  if ((location / kManifestName).stat()) return {};
  const std::optional<FileInfo> info = location.stat();
  return info && info->is_directory ? survey(location) : History();
}

History History::of(std::vector<HistoryEntry> entries) {
  History history;
  history.entries_ = std::move(entries);
  return history;
}

const HistoryEntry* History::first_failed() const {
  const auto found = std::ranges::find_if(entries_, [](const auto& e) { return !!e.failure; });
  return found == entries_.end() ? nullptr : &*found;
}

void History::check_all_read() const {
  if (const HistoryEntry* entry = first_failed()) {
    throw_error(entry->failure->kind(),
                formatted("the run's order is unknown while {} cannot be read: {}",
                          entry->position.to_string(), entry->failure->message()));
  }
}

const HistoryEntry* History::find(const Position& position) const {
  const auto found =
      std::ranges::find(entries_, position.directory_name(),
                        [](const HistoryEntry& entry) { return entry.position.directory_name(); });
  return found == entries_.end() ? nullptr : &*found;
}

History History::with(HistoryEntry entry) const {
  History later = *this;
  later.forget({&entry, 1});
  const auto place =
      std::ranges::upper_bound(later.entries_, entry.position, {}, &HistoryEntry::position);
  later.entries_.insert(place, std::move(entry));
  apply_rollbacks(later.entries_);
  return later;
}

void History::forget(std::span<const HistoryEntry> entries) {
  std::set<std::string> names;
  for (const HistoryEntry& entry : entries) names.insert(entry.position.directory_name());
  std::erase_if(entries_, [&](const HistoryEntry& entry) {
    return names.contains(entry.position.directory_name());
  });
}

std::vector<const HistoryEntry*> History::counting_steps() const {
  std::vector<const HistoryEntry*> steps;
  for (const HistoryEntry& entry : entries_) {
    if (entry.counts() && !entry.position.recovery) steps.push_back(&entry);
  }
  return steps;
}

const HistoryEntry* History::latest() const {
  const auto found =
      std::ranges::find_if(entries_.rbegin(), entries_.rend(), &HistoryEntry::counts);
  return found == entries_.rend() ? nullptr : &*found;
}

std::optional<int64_t> History::latest_step() const {
  const std::vector<const HistoryEntry*> steps = counting_steps();
  return steps.empty() ? std::nullopt : std::optional(steps.back()->position.step);
}

std::vector<int64_t> History::steps() const {
  std::vector<int64_t> numbers;
  for (const HistoryEntry* entry : counting_steps()) numbers.push_back(entry->position.step);
  return numbers;
}

Ranking History::ranking(const std::string& metric, std::optional<MetricMode> mode) const {
  for (const HistoryEntry& entry : std::views::reverse(entries_)) {
    const StepRecord& own = entry.record;
    if (!entry.counts() || own.metric.empty() || !(metric.empty() || metric == own.metric))
      continue;
    return {own.metric, mode.value_or(own.maximize ? MetricMode::kMax : MetricMode::kMin)};
  }
  return {metric, mode.value_or(MetricMode::kMin)};
}

std::vector<const HistoryEntry*> History::ranked_steps(const Ranking& ranking) const {
  const std::string& metric = ranking.metric;
  std::vector<const HistoryEntry*> ranked = counting_steps();
  const auto unranked = std::ranges::stable_partition(
      ranked, [&](const HistoryEntry* entry) { return entry->metric(metric).has_value(); });
  std::ranges::reverse(unranked);
  std::ranges::stable_sort(ranked.begin(), unranked.begin(), {}, [&](const HistoryEntry* entry) {
    return entry->metric(metric).value_or(0) * (ranking.mode == MetricMode::kMin ? 1 : -1);
  });
  return ranked;
}

const HistoryEntry* History::best(const Ranking& ranking) const {
  const std::vector<const HistoryEntry*> ranked = ranked_steps(ranking);
  return ranked.empty() || !ranked[0]->metric(ranking.metric) ? nullptr : ranked[0];
}

std::vector<Position> History::resume_order() const {
  std::vector<Position> order;
  for (const HistoryEntry& entry : std::views::reverse(entries_)) {
    if (!entry.superseded) order.push_back(entry.position);
  }
  return order;
}

std::optional<Position> History::to_read() const {
  check_all_read();
  const std::vector<Position> order = resume_order();
  if (order.empty()) return std::nullopt;
  const auto step = std::ranges::find(order, std::optional<Recovery>(), &Position::recovery);
  return step == order.end() ? order[0] : *step;
}

std::vector<const HistoryEntry*> History::expired(const ManagerOptions& options) const {
  std::set<const HistoryEntry*> kept;
  const auto keep_first = [&](auto&& entries, int64_t count) {
    for (const HistoryEntry* entry : entries) {
      if (count-- > 0) kept.insert(entry);
    }
  };
  keep_first(std::views::reverse(counting_steps()),
             std::max<int64_t>(options.keep_last.value_or(1), 1));
  keep_first(ranked_steps(ranking(options.metric, options.mode)), options.keep_best.value_or(0));

  const bool keeps_all = !options.keep_last && !options.keep_period && !options.keep_best;
  std::vector<const HistoryEntry*> expired;
  size_t recoveries = 0;
  for (const HistoryEntry& entry : std::views::reverse(entries_)) {
    const bool stays =
        entry.position.recovery
            ? entry.counts() && ++recoveries <= kRecoveriesKept
            : keeps_all || kept.contains(&entry) ||
                  (options.keep_period && entry.position.step % *options.keep_period == 0);
    if (!stays && entry.readable) expired.push_back(&entry);
  }
  std::ranges::reverse(expired);
  return expired;
}

}  // namespace torchcairn
