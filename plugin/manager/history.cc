#include "manager/history.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "base/text.h"
#include "format/manifest.h"
#include "format/names.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr size_t kRecoveriesKept = 2;

// Nothing if the directory has no manifest.
std::optional<HistoryEntry> read_entry(const Location& directory, const Position& position) {
  HistoryEntry entry{position};
  try {
    entry.summary = ManifestReader(directory).summary();
  } catch (const NotFoundError&) {
    return std::nullopt;
  } catch (const CancelledError&) {
    throw;
  } catch (const CheckpointError&) {
    return entry;
  }
  entry.readable = true;
  entry.record = entry.summary.record.value_or(StepRecord());
  // In nested loops, a recovery point's epoch says nothing about its step.
  if (position.recovery && entry.summary.record) entry.position.step = entry.record.step;
  return entry;
}

}  // namespace

std::string Position::directory_name() const {
  return recovery ? cat("recovery-", recovery->epoch, "-", recovery->batch) : cat(step);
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
  return recovery ? cat("epoch ", recovery->epoch, ", batch ", recovery->batch)
                  : cat("step ", step);
}

std::optional<double> HistoryEntry::metric(const std::string& name) const {
  const auto found = record.metrics.find(name);
  if (found == record.metrics.end() || std::isnan(found->second)) return std::nullopt;
  return found->second;
}

History History::scan(const Location& directory, const History* earlier) {
  std::map<std::string, const HistoryEntry*> known;
  for (size_t i = 0; earlier != nullptr && i < earlier->entries_.size(); ++i) {
    const HistoryEntry& entry = earlier->entries_[i];
    if (entry.readable) known[entry.position.directory_name()] = &entry;
  }
  History history;
  for (const FileInfo& file : directory.list()) {
    const std::optional<Position> position = Position::of_directory(file.name);
    if (!position || !file.is_directory) continue;
    if (known.contains(file.name)) {
      history.entries_.push_back(*known[file.name]);
    } else if (auto entry = read_entry(directory / file.name, *position)) {
      history.entries_.push_back(std::move(*entry));
    }
  }
  std::ranges::sort(history.entries_, {}, [](const HistoryEntry& entry) {
    return std::tie(entry.readable, entry.record.sequence, entry.position);
  });
  for (HistoryEntry& entry : history.entries_) {
    entry.superseded =
        std::ranges::count(history.entries_.back().record.superseded, entry.record.sequence) > 0;
  }
  return history;
}

History History::scan_if_run(const Location& location) {
  const std::optional<FileInfo> info = location.stat();
  const bool may_be_run = info && info->is_directory && !(location / kManifestName).stat();
  return may_be_run ? scan(location) : History();
}

const HistoryEntry* History::find(const Position& position) const {
  const auto found =
      std::ranges::find(entries_, position.directory_name(),
                        [](const HistoryEntry& entry) { return entry.position.directory_name(); });
  return found == entries_.end() ? nullptr : &*found;
}

void History::forget(const Position& position) {
  if (const HistoryEntry* entry = find(position))
    entries_.erase(entries_.begin() + (entry - entries_.data()));
}

std::vector<const HistoryEntry*> History::counting_steps() const {
  std::vector<const HistoryEntry*> steps;
  for (const HistoryEntry& entry : entries_) {
    if (entry.counts() && !entry.position.recovery) steps.push_back(&entry);
  }
  return steps;
}

const HistoryEntry* History::latest() const {
  return entries_.empty() || !entries_.back().readable ? nullptr : &entries_.back();
}

std::optional<int64_t> History::latest_step() const {
  const std::vector<const HistoryEntry*> steps = counting_steps();
  return steps.empty() ? std::nullopt : std::optional(steps.back()->position.step);
}

std::vector<int64_t> History::steps() const {
  std::vector<int64_t> numbers;
  for (const HistoryEntry* entry : counting_steps()) numbers.push_back(entry->position.step);
  std::ranges::sort(numbers);
  return numbers;
}

Ranking History::ranking(const std::string& metric, std::optional<MetricMode> mode) const {
  const StepRecord own = latest() == nullptr ? StepRecord() : latest()->record;
  const std::string& name = metric.empty() ? own.metric : metric;
  return {name,
          mode.value_or(name == own.metric && own.maximize ? MetricMode::kMax : MetricMode::kMin)};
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
    if (entry.counts()) {
      order.push_back(entry.position);
    } else if (!entry.readable) {
      order.insert(std::ranges::find_if(
                       order, [&](const Position& other) { return other < entry.position; }),
                   entry.position);
    }
  }
  return order;
}

std::optional<Position> History::to_read() const {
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
