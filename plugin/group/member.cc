#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "group/sides.h"

namespace torchcairn {
namespace {

class MemberRank {
 public:
  explicit MemberRank(Channel& channel) : channel_(channel) {}

  std::string run(Round round, const std::function<std::string()>& offer) {
    const std::unique_lock opening = channel_.begin_round(round);
    const auto compose = [&] { message_ = kSuccess + channel_.topic() + '\0' + offer(); };
    if (const auto failure = Failure::of(compose, channel_.rank())) message_ = failure->encoded();
    if (!channel_.is_first_round()) channel_.set(inbox_key(), std::move(message_));
    if (const auto failure = Failure::of([&] { await_verdict(); })) give_up(*failure);

    const bool succeeded = verdict_[0] == kSuccess || verdict_[0] == kOwnReplies;
    if (verdict_[0] == kOwnReplies) {
      verdict_ += channel_.get(channel_.outbox_key(channel_.rank())).value_or("");
      channel_.erase(channel_.outbox_key(channel_.rank()));
    }
    if (!succeeded || round != Round::kMore) channel_.fall_silent();
    if (!succeeded || round != Round::kLast || channel_.await_subtree())
      channel_.erase(inbox_key());
    if (!succeeded || round == Round::kLast) channel_.flush();
    if (!succeeded) Failure::decoded(verdict_).raise();
    return verdict_.substr(1);
  }

 private:
  std::string inbox_key() const { return channel_.inbox_key(channel_.rank()); }

  void await_verdict() {
    if (!channel_.is_first_round()) leader_.emplace(!channel_.ranks_are_arriving());
    double next_look = channel_.beat_interval();
    channel_.poll([&](double waited) {
      // Read the id before the verdict: rank 0 may publish its next id right after answering.
      const auto published =
          channel_.is_first_round() ? channel_.get(Channel::kOperationKey) : std::nullopt;
      if (channel_.has_id() && accept(channel_.get(channel_.verdict_key()))) return true;
      if (published && *published != channel_.id()) join(*published, waited);
      has_polled_ = true;
      if (waited < next_look) return false;
      next_look = waited + channel_.beat_interval();
      look_at_leader(waited);
      return false;
    });
  }

  // Only rank 0's verdict counts. Another rank's may be left from before the job restarted.
  bool accept(std::optional<std::string> verdict) {
    if (!verdict || verdict->starts_with(kGaveUp)) return false;
    verdict_ = std::move(*verdict);
    return true;
  }

  void join(const std::string& id, double now) {
    if (channel_.has_id()) channel_.erase(inbox_key());
    channel_.set_id(id);
    channel_.set(inbox_key(), message_);
    // Only an id that appears while we wait shows that rank 0 is alive. One that was there already
    // may be left from before the job restarted.
    if (has_polled_) leader_.emplace(false).hear("joined", now);
  }

  // Throws GroupError if rank 0 has been silent, or has made no progress, for too long.
  void look_at_leader(double now) {
    const auto beat = channel_.has_id() ? channel_.get(channel_.alive_key(0)) : std::nullopt;
    if (!leader_) leader_.emplace(false, beat.value_or(""));
    leader_->hear(beat, now);

    const std::string& topic = channel_.topic();
    if (leader_->silent_for(now) >= channel_.silence()) channel_.fail_for_silence("rank 0");
    if (leader_->stalled_for(now) >= channel_.timeout() + channel_.grace()) {
      if (!leader_->has_joined()) {
        throw GroupError(
            formatted("rank 0 did not join the {} within {} s", topic, channel_.timeout()),
            every_rank_must_call());
      }
      throw GroupError(formatted("rank 0 is alive, but got no further in the {} for {} s", topic,
                                 channel_.timeout()),
                       "Check its storage, or raise the timeout");
    }
    if (!channel_.has_id() && now >= channel_.warning_time() && !std::exchange(has_warned_, true)) {
      log_warning(formatted("rank {} is waiting for rank 0 to join the {}. {}", channel_.rank(),
                            topic, every_rank_must_call()));
    }
  }

  // Throws `failure` and makes it the round's outcome, unless rank 0 has just answered. The message
  // stays, because rank 0 may be fetching it.
  void give_up(const Failure& failure) {
    const Failure told{failure.kind,
                       formatted("rank {} gave up: {}", channel_.rank(), failure.message())};
    Failure::of([&] {
      if (channel_.has_id())
        accept(channel_.set_if_absent(channel_.verdict_key(), kGaveUp + told.encoded()));
    });
    if (verdict_.empty()) failure.raise();
  }

  Channel& channel_;
  std::string message_;
  std::string verdict_;
  std::optional<Vitals> leader_;
  bool has_polled_ = false;
  bool has_warned_ = false;
};

}  // namespace

std::string join_round(Channel& channel, Round round, const std::function<std::string()>& offer) {
  return MemberRank(channel).run(round, offer);
}

}  // namespace torchcairn
