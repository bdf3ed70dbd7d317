#include "group/heartbeat.h"

#include <utility>

#include "base/text.h"

namespace torchcairn {
namespace {

std::string_view progress_in(std::string_view beat) { return beat.substr(beat.find(' ') + 1); }

}  // namespace

void Heartbeat::start(KeyFinder find_key) {
  const std::scoped_lock lock(mutex_);
  find_key_ = std::move(find_key);
  caller_ = current_caller();
}

bool Heartbeat::stop() {
  const std::scoped_lock lock(mutex_);
  find_key_ = nullptr;
  return std::exchange(has_beaten_, false);
}

void Heartbeat::beat(Group& group) {
  std::unique_lock lock(mutex_);
  const KeyFinder find_key = find_key_;
  const uint64_t progress = progress_of(caller_);
  has_beaten_ |= find_key != nullptr;
  lock.unlock();

  const std::optional<std::string> key = find_key ? find_key(group) : std::nullopt;
  const std::optional<std::string> former = std::exchange(written_, key);
  if (former && former != key) group.erase(*former);
  if (key) group.set(*key, formatted("{} {}", ++beats_, progress));
}

bool Vitals::hear(const std::optional<std::string>& beat, double now) {
  if (!beat || *beat == beat_) return false;
  const bool is_further = !joined_ || progress_in(*beat) != progress_in(beat_);
  joined_ = true;
  beat_ = *beat;
  last_beat_ = now;
  if (is_further) last_progress_ = now;
  return is_further;
}

}  // namespace torchcairn
