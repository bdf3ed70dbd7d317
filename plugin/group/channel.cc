#include "group/channel.h"

#include <map>

#include "base/process_local.h"
#include "base/stopwatch.h"
#include "base/text.h"

namespace torchcairn {
namespace {

constexpr int64_t kBranches = 4;

std::shared_ptr<CallLock> opening_lock_of(const Group* group) {
  struct Locks {
    std::mutex mutex;
    std::map<const Group*, std::weak_ptr<CallLock>> by_group;
  };
  auto& locks = process_local<Locks>();
  const std::scoped_lock guard(locks.mutex);
  std::erase_if(locks.by_group, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<CallLock> lock = locks.by_group[group].lock();
  if (!lock) locks.by_group[group] = lock = std::make_shared<CallLock>("the group");
  return lock;
}

std::string alive_key_in(const std::string& id, int rank) {
  return formatted("torchcairn/{}/alive/{}", id, rank);
}

// Polls less often as the wait grows, and in larger groups, to spare the store.
void pause_after(double waited, int ranks) {
  const double longest = std::clamp(ranks / 2000.0, 0.05, 0.5);
  std::this_thread::sleep_for(std::chrono::duration<double>(std::clamp(waited / 8, 1e-4, longest)));
}

}  // namespace

std::optional<Failure> Failure::of(const std::function<void()>& work, int rank) {
  const std::string who = rank < 0 ? "" : formatted("rank {}: ", rank);
  try {
    work();
    return std::nullopt;
  } catch (const CheckpointError& error) {
    return Failure{error.kind(), formatted("{}{}", who, error.cause()),
                   std::string(error.advice())};
  } catch (const std::exception& error) {
    return Failure{ErrorKind::kOther, formatted("{}{}", who, error.what())};
  }
}

Failure Failure::decoded(std::string_view bytes) {
  const size_t end = std::min(bytes.find('\0', 1), bytes.size());
  return {static_cast<ErrorKind>(bytes[0]), std::string(bytes.substr(1, end - 1)),
          std::string(bytes.substr(std::min(end + 1, bytes.size())))};
}

Channel::Channel(std::shared_ptr<Group> group, std::string topic, double timeout, double silence)
    : rank_(group->rank()),
      size_(group->size()),
      topic_(std::move(topic)),
      timeout_(timeout),
      silence_(silence),
      opening_(opening_lock_of(group.get())),
      store_(
          std::move(group), [heartbeat = heartbeat_](Group& store) { heartbeat->beat(store); },
          beat_interval()) {}

std::unique_lock<CallLock> Channel::begin_round(Round round) {
  std::unique_lock lock(*opening_, std::defer_lock);
  if (++round_ == 0) lock.lock();
  kind_ = round;
  start_heartbeat();
  return lock;
}

void Channel::set_id(std::string id) {
  id_ = std::move(id);
  start_heartbeat();
}

// A rank may be busy with its offer when rank 0 publishes the id, so the heartbeat looks for it.
void Channel::start_heartbeat() {
  heartbeat_->start([id = id_, rank = rank_](Group& store) {
    const std::optional<std::string> found = id.empty() ? store.get(kOperationKey) : id;
    return found ? std::optional(alive_key_in(*found, rank)) : std::nullopt;
  });
}

void Channel::fall_silent() {
  if (heartbeat_->stop())
    store_.post([heartbeat = heartbeat_](Group& store) { heartbeat->beat(store); });
}

std::string Channel::alive_key(int rank) const { return alive_key_in(id_, rank); }

std::string Channel::inbox_key(int rank) const {
  return formatted("torchcairn/{}/{}/in/{}", id_, round_, rank);
}

std::string Channel::outbox_key(int rank) const {
  return formatted("torchcairn/{}/{}/out/{}", id_, round_, rank);
}

std::string Channel::verdict_key(int rounds_ago) const {
  return formatted("torchcairn/{}/{}/verdict", id_, round_ - rounds_ago);
}

std::optional<std::string> Channel::get(std::string key) {
  return call([key = std::move(key)](Group& store) { return store.get(key); });
}

bool Channel::contains(std::string key) {
  return call([key = std::move(key)](Group& store) { return store.contains(key); });
}

void Channel::set(std::string key, std::string value) {
  call([key = std::move(key), value = std::move(value)](Group& store) { store.set(key, value); });
}

std::optional<std::string> Channel::set_if_absent(std::string key, std::string value) {
  return call([key = std::move(key), value = std::move(value)](Group& store) {
    return store.set_if_absent(key, value);
  });
}

void Channel::erase(std::string key) {
  store_.post([key = std::move(key)](Group& store) { store.erase(key); });
}

void Channel::flush() noexcept {
  Failure::of([&] { call([](Group&) {}); });
}

// Uses a copy, because a broadcast that timed out may still write to its buffer later.
bool Channel::broadcast(MutableBytes data, int root) {
  const auto copy = std::make_shared<std::vector<std::byte>>(data.begin(), data.end());
  const bool was_sent =
      call_within(timeout_, [copy, root](Group& group) { return group.broadcast(*copy, root); });
  if (was_sent) std::ranges::copy(*copy, data.begin());
  note_progress();
  return was_sent;
}

void Channel::call_collective(const std::function<void(Group&)>& job) {
  call_within(timeout_, job);
  note_progress();
}

void Channel::report_lost_store(std::string_view reason) const {
  throw GroupError(
      formatted("lost the group's store during the {}. Its host, usually rank 0, has probably died "
                "or is frozen: {}",
                topic_, first_line(reason)));
}

void Channel::poll(const std::function<bool(double)>& ready) const {
  for (WaitingTime waited; !ready(waited.seconds()); pause_after(waited.seconds(), size_))
    throw_if_cancelled();
}

bool Channel::await_readers(int first, int end) noexcept {
  Failure::of([&] {
    for (WaitingTime waited; first < end && waited.seconds() < grace();) {
      if (contains(inbox_key(first))) {
        pause_after(waited.seconds(), size_);
      } else {
        ++first;
      }
    }
  });
  return first >= end;
}

bool Channel::await_subtree() noexcept {
  const auto child = [&](int64_t i) { return std::min<int64_t>(rank_ * kBranches + i, size_); };
  return await_readers(child(1), child(kBranches + 1));
}

void Channel::fail_for_silence(std::string_view ranks) const {
  throw GroupError(formatted(
      "{} did not finish the {}, and gave no sign of life for {} s. It has died or is frozen",
      ranks, topic(), silence()));
}

}  // namespace torchcairn
