// A collective operation, as rounds in which every rank sends rank 0 a message and gets a reply.
// group/channel.h has the keys that it takes, and leader.cc and member.cc the two sides.
#pragma once

#include <functional>
#include <memory>

#include "format/codec.h"
#include "group/peer_watch.h"
#include "group/sides.h"

namespace torchcairn {

// What each rank does in a round. Only `offer` runs on ranks other than 0.
template <typename Message, typename Reply>
struct Exchange {
  std::function<Message()> offer;
  std::function<void(int rank, Message)> take = [](int, const Message&) {};  // In order of rank.
  std::function<Reply()> decide = [] { return Reply(); };
  std::function<Reply(int rank)> reply_to{};  // If set, each rank gets this and not the decision.
};

// Used by one thread at a time. A round ends the same way on every rank that is there. It throws,
// naming a rank, if one of that rank's steps throws, if it falls silent, or if it neither arrives
// nor gets further for `timeout` seconds. After that the operation is of no more use.
class GroupOperation {
 public:
  // Without a group there is one rank. Ranks whose `topic` differs get a GroupError.
  GroupOperation(std::shared_ptr<Group> group, std::string topic, double timeout,
                 double silence = kLongestSilence);

  int rank() const { return channel_ ? channel_->rank() : 0; }
  int size() const { return channel_ ? channel_->size() : 1; }

  // For the rounds from now on.
  void set_topic(std::string topic);

  // Rank 0's own message and reply are never encoded.
  template <typename Message, typename Reply>
  Reply exchange(Round round, const Exchange<Message, Reply>& steps) {
    Reply reply;
    if (rank() != 0) {
      decode(take_part(round, [&] { return encode(steps.offer()); }), reply);
      return reply;
    }
    const auto take = [&](int from, std::string_view bytes) {
      Message message;
      decode(bytes, message);
      steps.take(from, std::move(message));
    };
    const auto decide = [&] {
      reply = steps.decide();
      if (steps.reply_to) reply = steps.reply_to(0);
    };
    const auto encoded = [&](int to) {
      return steps.reply_to ? encode(steps.reply_to(to)) : encode(reply);
    };
    lead(round,
         {[&] { steps.take(0, steps.offer()); }, take, decide, encoded, steps.reply_to != nullptr});
    return reply;
  }

  // Runs `work` on every rank, and shares any failure.
  void all(Round round, const std::function<void()>& work);

  // Runs `work` on rank 0, and gives every rank the result.
  Value from_first(Round round, const std::function<Value()>& work);

  void broadcast(MutableBytes data, int root);
  // These three need other ranks. The job owns all that it uses, since a timeout leaves it running.
  std::optional<std::string> broadcast_device(std::vector<std::string> devices);
  void call_collective(const std::function<void(Group&)>& job) { channel_->call_collective(job); }
  PeerWatch watch_peers() { return PeerWatch(*channel_); }

  // After the last recurring round: rank 0 lets the others fetch their reply. It never fails.
  void finish() noexcept;

 private:
  void lead(Round round, const LeaderSteps& steps);
  std::string take_part(Round round, const std::function<std::string()>& offer);

  std::unique_ptr<Channel> channel_;  // Null for a lone rank.
};

}  // namespace torchcairn
