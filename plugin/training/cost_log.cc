#include "training/cost_log.h"

#include <ranges>

namespace torchcairn {

std::optional<SaveCost> CostLog::Entry::cost() const {
  const SaveMeter::Reading reading = meter->read();
  if (!reading.since_commit) return std::nullopt;
  return SaveCost{.step = position.step,
                  .stall_seconds = seconds_in_call + reading.seconds_waited,
                  .durable_seconds = since_start.seconds_until(*reading.since_commit),
                  .bytes_written = reading.traffic.written,
                  .bytes_shared = reading.traffic.shared,
                  .is_recovery = position.recovery.has_value()};
}

void CostLog::begin_stall() {
  const std::scoped_lock lock(mutex_);
  if (!stall_) stall_.emplace();
}

void CostLog::cancel_stall() {
  const std::scoped_lock lock(mutex_);
  stall_.reset();
}

void CostLog::add(const Position& position, std::shared_ptr<const SaveMeter> meter) {
  constexpr size_t kEntriesKept = 8;
  const std::scoped_lock lock(mutex_);
  const Stopwatch since_start = std::exchange(stall_, std::nullopt).value_or(Stopwatch());
  entries_.push_back({position, since_start, since_start.seconds(), std::move(meter)});
  if (entries_.size() > kEntriesKept) entries_.pop_front();
}

void CostLog::end_stall() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(stall_, std::nullopt)) return;  // The call led to no save on this rank.
  if (!entries_.empty()) entries_.back().seconds_in_call = entries_.back().since_start.seconds();
}

std::optional<CostLog::Stall> CostLog::last_stall() const {
  const std::scoped_lock lock(mutex_);
  if (entries_.empty()) return std::nullopt;
  const Entry& last = entries_.back();
  return Stall{last.seconds_in_call + last.meter->read().seconds_waited,
               last.since_start.seconds()};
}

std::optional<SaveCost> CostLog::last_commit() const {
  const std::scoped_lock lock(mutex_);
  for (const Entry& entry : std::views::reverse(entries_)) {
    if (const std::optional<SaveCost> cost = entry.cost()) return cost;
  }
  return std::nullopt;
}

std::vector<SaveCost> CostLog::take_commits() {
  const std::scoped_lock lock(mutex_);
  std::vector<SaveCost> costs;
  for (Entry& entry : entries_) {
    const std::optional<SaveCost> cost = entry.is_taken ? std::nullopt : entry.cost();
    if (!cost) continue;
    costs.push_back(*cost);
    entry.is_taken = true;
  }
  return costs;
}

}  // namespace torchcairn
