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

// Whether listing all files takes fewer requests than reading each manifest.
bool has_few_files(const Summary& summary) {
  constexpr uint64_t kMostBytes = uint64_t{50} << 30U;
  return summary.world_size <= 16 && summary.tensor_bytes <= kMostBytes;
}

// A file that has the name of a step is none. A link counts even while its target is out of reach.
std::optional<HistoryEntry> read_step(const Location& step, const Position& position) {
  std::optional<HistoryEntry> entry = read_history_entry(step, position);
  if (!entry || !entry->failure) return entry;
  const std::optional<FileInfo> info = step.stat();
  return info && !info->is_directory && !info->is_link ? std::nullopt : entry;
}

void insert_in_order(std::vector<HistoryEntry>& entries, HistoryEntry entry) {
  const auto place = std::ranges::upper_bound(entries, entry.position, {}, &HistoryEntry::position);
  entries.insert(place, std::move(entry));
}

// A recovery point is known by its epoch and batch alone.
bool has_same_name(const Position& a, const Position& b) {
  return a.recovery == b.recovery && (a.recovery || a.step == b.step);
}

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

History History::scan(const Location& directory) {
  History history = survey(directory);
  history.check_all_read();
  return history;
}

History History::survey(const Location& directory) {
  History history;
  history.update(directory, directory.fs().names(directory.path()), {});
  return history;
}

std::vector<Position> History::refresh(const Location& directory) {
  const HistoryEntry* first_again =
      entries_.data() + (entries_.size() - std::min(entries_.size(), kAlwaysReadAgain));
  std::vector<Position> read = update(directory, directory.fs().names(directory.path()),
                                      [&](const HistoryEntry& it) { return &it < first_again; });
  check_all_read();
  return read;
}

void History::revalidate(const Location& directory) {
  const auto files = entries_.empty() || !has_few_files(entries_.back().summary)
                         ? std::nullopt
                         : directory.fs().files_below(directory.path());
  if (!files) {
    *this = scan(directory);
    return;
  }
  std::vector<std::string> names;
  std::map<std::string, std::set<std::string>, std::less<>> saves;
  for (const std::string& file : *files) {
    const std::vector<std::string_view> parts = split(file, '/');
    if (parts.size() == 2 && parts[1] == kManifestName) names.emplace_back(parts[0]);
    if (const auto id = parts.size() > 1 ? save_id_of(parts[1]) : std::nullopt)
      saves[std::string(parts[0])].insert(*id);
  }
  const auto is_alone = [&](const HistoryEntry& entry) {
    return saves[entry.position.directory_name()] == std::set{entry.summary.save_id};
  };
  const HistoryEntry* furthest = &entries_.back();
  update(directory, names, [&](const HistoryEntry& it) { return &it != furthest && is_alone(it); });
  for (HistoryEntry& entry : entries_) entry.is_alone = is_alone(entry);
  check_all_read();
}

std::vector<Position> History::update(const Location& directory,
                                      const std::vector<std::string>& names,
                                      const std::function<bool(HistoryEntry&)>& is_current) {
  std::vector<Position> unknown;
  std::vector<int64_t> steps;
  for (const std::string& name : names) {
    // A run can have thousands of steps, and of_directory() splits and formats each name.
    const bool is_plain = !name.empty() && name[0] >= '1' && name[0] <= '9';
    if (const std::optional<int64_t> step = is_plain ? parse_int(name) : std::nullopt) {
      steps.push_back(*step);
    } else if (const std::optional<Position> position = Position::of_directory(name)) {
      position->recovery ? unknown.push_back(*position) : steps.push_back(position->step);
    }
  }
  std::ranges::sort(steps);
  std::vector<bool> stays(entries_.size());
  auto known = entries_.begin();
  for (const int64_t step : steps) {
    while (known != entries_.end() && known->position < Position{step}) ++known;
    if (known != entries_.end() && known->position == Position{step} && known->readable &&
        is_current(*known)) {
      stays[known - entries_.begin()] = true;
    } else {
      unknown.push_back({step});
    }
  }
  std::vector<std::optional<HistoryEntry>> read(unknown.size());
  parallel_for(unknown.size(), directory.requests_at_once(), [&](size_t i, size_t) {
    read[i] = read_step(directory / unknown[i].directory_name(), unknown[i]);
  });
  std::erase_if(entries_, [&](const HistoryEntry& it) { return !stays[&it - entries_.data()]; });
  std::erase_if(read, [](const auto& entry) { return !entry; });
  std::ranges::sort(read, {}, [](const auto& entry) { return entry->position; });
  std::vector<Position> positions;
  for (std::optional<HistoryEntry>& entry : read) {
    positions.push_back(entry->position);
    insert_in_order(entries_, std::move(*entry));
  }
  apply_rollbacks(entries_);
  return positions;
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
  for (const HistoryEntry& entry : std::views::reverse(entries_)) {
    if (has_same_name(entry.position, position)) return &entry;
  }
  return nullptr;
}

void History::add(HistoryEntry entry) {
  forget({&entry, 1});
  insert_in_order(entries_, std::move(entry));
  apply_rollbacks(entries_);
}

void History::forget(std::span<const HistoryEntry> entries) {
  std::set<Position> positions;
  for (const HistoryEntry& entry : entries) {
    if (const HistoryEntry* own = find(entry.position)) positions.insert(own->position);
  }
  if (positions.empty()) return;
  std::erase_if(entries_, [&](const HistoryEntry& it) { return positions.contains(it.position); });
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
  if (options.keep_best)
    keep_first(ranked_steps(ranking(options.metric, options.mode)), *options.keep_best);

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
