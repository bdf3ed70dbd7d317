#include <map>
#include <utility>

#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"
#include "group/sides.h"

namespace torchcairn {
namespace {

// Batching saves requests, and the bound keeps few messages in memory at once.
constexpr int kRanksPerRequest = 64;  // Until the size of the messages is known.
constexpr size_t kBytesPerRequest = 32 * kMiB;

std::string ranks_text(const std::vector<int>& ranks) {
  std::vector<std::string> names;
  for (const int rank : ranks) names.push_back(std::to_string(rank));
  return (ranks.size() == 1 ? "rank " : "ranks ") + join_first(names, 16);
}

class Leader {
 public:
  Leader(Channel& channel, const LeaderSteps& steps) : channel_(channel), steps_(steps) {}

  void run(Round round) {
    const std::unique_lock opening = channel_.begin_round(round);
    if (channel_.is_first_round()) publish_id();
    attempt(steps_.own, 0);
    collect();
    if (channel_.is_first_round()) channel_.erase(Channel::kOperationKey);
    // If a rank has given up meanwhile, fail too, instead of committing without it.
    if (!failure_ && !channel_.ranks_are_arriving()) heed(channel_.get(channel_.verdict_key()));
    if (!failure_) answer();
    if (failure_ || round != Round::kMore) channel_.fall_silent();
    if (failure_) share_failure();
    if (round == Round::kLast) {
      if (channel_.await_subtree()) channel_.erase(channel_.verdict_key());
      channel_.flush();
    }
  }

 private:
  // The first failure counts.
  void attempt(const std::function<void()>& work, int rank = -1) {
    std::optional<Failure> failure = Failure::of(work, rank);
    if (!failure_) failure_ = std::move(failure);
  }

  void publish_id() {
    if (const std::optional<std::string> abandoned = channel_.get(Channel::kOperationKey)) {
      channel_.set_id(*abandoned);
      channel_.fall_silent();
      channel_.erase(channel_.verdict_key());
      for (int rank = 0; rank < channel_.size(); ++rank) {
        channel_.erase(channel_.inbox_key(rank));
        channel_.erase(channel_.alive_key(rank));
      }
    }
    channel_.set_id(random_hex(16));
    channel_.set(Channel::kOperationKey, channel_.id());
  }

  // Waits for all ranks even after a failure, so that none is still writing when rank 0 cleans up.
  void collect() {
    note_progress();
    double next_look = look_interval();
    attempt([&] {
      try {
        channel_.poll([&](double waited) {
          while (next_ < channel_.size() && take_batch()) note_progress();
          if (next_ == channel_.size()) return true;
          if (waited < next_look) return false;
          next_look = waited + look_interval();
          look_at_absent_ranks(waited);
          return false;
        });
      } catch (const CancelledError&) {
        throw CancelledError("rank 0: interrupted");
      }
    });
    if (next_ == channel_.size() && !channel_.is_first_round())
      channel_.erase(channel_.verdict_key(1));
  }

  double look_interval() const { return channel_.silence() / 12; }
  int batch_end(int first, size_t largest) const {
    const size_t ranks = largest == 0 ? kRanksPerRequest : kBytesPerRequest / largest;
    return std::min(first + std::max(static_cast<int>(ranks), 1), channel_.size());
  }

  bool take_batch() {
    std::vector<std::string> keys;
    for (int rank = next_; rank < batch_end(next_, largest_message_); ++rank)
      keys.push_back(channel_.inbox_key(rank));
    const auto messages =
        channel_.call([keys = std::move(keys)](Group& store) { return store.get_all(keys); });
    if (!messages) return false;
    for (const std::string& message : *messages) {
      if (!failure_) attempt([&] { take(next_, message); });
      ++next_;
      largest_message_ = std::max(largest_message_, message.size());
    }
    return true;
  }

  void take(int rank, std::string_view message) const {
    if (message[0] != kSuccess) Failure::decoded(message).raise();
    const std::string_view topic = message.substr(1, message.find('\0') - 1);
    if (topic != channel_.topic()) {
      throw GroupError(formatted(
          "rank {} is in the {}, but rank 0 is in the {}. All ranks must make the same call", rank,
          topic, channel_.topic()));
    }
    steps_.take(rank, message.substr(topic.size() + 2));
  }

  // Keeps in `awaited_` the ranks whose message is not in yet, with what was last heard of them.
  void listen(double now) {
    if (!std::exchange(has_listened_, true)) {
      for (int rank = next_; rank < channel_.size(); ++rank)
        awaited_.emplace(rank, Vitals(!channel_.ranks_are_arriving()));
    }
    if (hear_all_at_once(now)) return;
    for (auto entry = awaited_.begin(); entry != awaited_.end();) {
      auto& [rank, vitals] = *entry;
      const bool is_in = rank < next_ || channel_.contains(channel_.inbox_key(rank));
      if (is_in || vitals.hear(channel_.get(channel_.alive_key(rank)), now)) note_progress();
      entry = is_in ? awaited_.erase(entry) : std::next(entry);
    }
  }

  // Says whether that has cleared them all. Only a suspect has to be asked after by itself.
  bool hear_all_at_once(double now) {
    std::erase_if(awaited_, [&](const auto& entry) { return entry.first < next_; });
    if (std::ssize(awaited_) <= kRanksPerRequest) return false;
    std::vector<std::string> keys;
    for (const auto& [rank, vitals] : awaited_) keys.push_back(channel_.alive_key(rank));
    const auto beats =
        channel_.call([keys = std::move(keys)](Group& store) { return store.get_all(keys); });
    if (!beats) return false;
    bool are_clear = true;
    auto beat = beats->begin();
    for (auto& [rank, vitals] : awaited_) {
      if (vitals.hear(*beat++, now)) note_progress();
      are_clear &= vitals.silent_for(now) < channel_.silence() &&
                   vitals.stalled_for(now) < channel_.timeout();
    }
    return are_clear;
  }

  // Throws GroupError for ranks that have been silent, or have made no progress, for too long.
  void look_at_absent_ranks(double now) {
    listen(now);
    const auto those = [&](const auto& is_one) {
      std::vector<int> ranks;
      for (const auto& [rank, vitals] : awaited_) {
        if (is_one(vitals)) ranks.push_back(rank);
      }
      return ranks.empty() ? "" : ranks_text(ranks);
    };
    const std::string& topic = channel_.topic();
    const double timeout = channel_.timeout();
    const double silence = channel_.silence();

    const std::string silent = those([&](const Vitals& v) { return v.silent_for(now) >= silence; });
    if (!silent.empty()) channel_.fail_for_silence(silent);
    const std::string away = those([](const Vitals& v) { return !v.has_joined(); });
    if (!away.empty() && now >= timeout) {
      throw GroupError(formatted("{} did not join the {} within {} s", away, topic, timeout),
                       every_rank_must_call());
    }
    if (!away.empty() && now >= channel_.warning_time() && channel_.is_first_round() &&
        !std::exchange(has_warned_, true)) {
      log_warning(formatted("rank 0 is waiting for {} to join the {}. {}", away, topic,
                            every_rank_must_call()));
    }
    const std::string stuck = those([&](const Vitals& v) { return v.stalled_for(now) >= timeout; });
    if (!stuck.empty()) {
      throw GroupError(
          formatted("{} is alive, but got no further in the {} for {} s. Check its storage, or "
                    "raise the timeout",
                    stuck, topic, timeout));
    }
  }

  // A verdict that is already there comes from a rank that gave up. Its failure becomes ours.
  void heed(const std::optional<std::string>& verdict) {
    if (verdict) failure_ = Failure::decoded(std::string_view(*verdict).substr(1));
  }

  void answer() {
    std::string verdict(1, kOwnReplies);
    attempt(
        [&] {
          steps_.decide();
          if (steps_.replies_differ) {
            send_own_replies();
          } else {
            verdict = kSuccess + steps_.reply(0);
          }
        },
        0);
    if (!failure_) heed(channel_.set_if_absent(channel_.verdict_key(), std::move(verdict)));
  }

  void send_own_replies() {
    for (int rank = 1; rank < channel_.size();) {
      std::vector<std::string> keys;
      std::vector<std::string> replies;
      for (size_t bytes = 0; rank < channel_.size() && bytes < kBytesPerRequest; ++rank) {
        keys.push_back(channel_.outbox_key(rank));
        bytes += replies.emplace_back(steps_.reply(rank)).size();
      }
      channel_.call([keys = std::move(keys), replies = std::move(replies)](Group& store) {
        store.set_all(keys, replies);
      });
      note_progress();
    }
  }

  [[noreturn]] void share_failure() {
    // If the store is lost, the others find that out for themselves.
    Failure::of([&] { channel_.set(channel_.verdict_key(), failure_->encoded()); });
    // Keep the verdict unless all ranks have read it, so that a late one still learns why.
    if (channel_.await_readers(1, channel_.size()) && next_ == channel_.size())
      channel_.erase(channel_.verdict_key());
    for (int rank = 1; steps_.replies_differ && rank < channel_.size(); ++rank)
      channel_.erase(channel_.outbox_key(rank));
    channel_.flush();
    failure_->raise();
  }

  Channel& channel_;
  const LeaderSteps& steps_;
  std::optional<Failure> failure_;
  int next_ = 1;  // The first rank whose message has not been taken.
  size_t largest_message_ = 0;
  std::map<int, Vitals> awaited_;
  bool has_listened_ = false;
  bool has_warned_ = false;
};

}  // namespace

void lead_round(Channel& channel, Round round, const LeaderSteps& steps) {
  Leader(channel, steps).run(round);
}

void withdraw_last_verdict(Channel& channel) noexcept {
  if (channel.has_id() && channel.await_readers(1, channel.size()))
    channel.erase(channel.verdict_key());
}

}  // namespace torchcairn
