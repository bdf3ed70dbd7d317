// One collective operation, as rounds in which every rank sends rank 0 a message and gets a reply.
//
// Rank 0 publishes a random session id, under which all other keys live. So nothing counts
// operations, and neither a restarted job nor one that has timed out can meet its own old keys.
// Waiting is polling: a blocking call would hold up the store's other users and could not be
// interrupted.
#pragma once

#include <functional>
#include <memory>

#include "format/codec.h"
#include "torchcairn/errors.h"
#include "torchcairn/group.h"

namespace torchcairn {

enum class Round : uint8_t { kMore, kLast };

// What each rank does in a round. Only `offer` runs on ranks other than 0.
template <typename Message, typename Reply>
struct Exchange {
  std::function<Message()> offer;
  std::function<void(int rank, Message)> take = [](int, const Message&) {};  // In order of rank.
  std::function<void()> decide = [] {};
  std::function<Reply(int rank)> reply = [](int) { return Reply(); };
};

// Used by one thread at a time. If any step of a round throws on any rank, or a rank stays away for
// `timeout` seconds, the round throws on every rank that is there, naming that rank.
class Session {
 public:
  // Without a group there is one rank. Ranks whose `topic` differs get a GroupError.
  Session(std::shared_ptr<Group> group, std::string topic, double timeout);

  int rank() const { return group_ ? group_->rank() : 0; }
  int size() const { return group_ ? group_->size() : 1; }

  // Rank 0's own message and reply are never encoded.
  template <typename Message, typename Reply>
  Reply exchange(Round round, const Exchange<Message, Reply>& steps) {
    Reply reply;
    if (rank() != 0) {
      decode(attend([&] { return encode(steps.offer()); }), reply);
      return reply;
    }
    const auto take = [&](int from, std::string_view bytes) {
      Message message;
      decode(bytes, message);
      steps.take(from, std::move(message));
    };
    const auto decide = [&] {
      steps.decide();
      reply = steps.reply(0);
    };
    lead(round, {[&] { steps.take(0, steps.offer()); }, take, decide,
                 [&](int to) { return encode(steps.reply(to)); }});
    return reply;
  }

  // Runs `work` on every rank, and shares any failure.
  void all(Round round, const std::function<void()>& work);

  // Runs `work` on rank 0, and gives every rank the result.
  Value from_first(Round round, const std::function<Value()>& work);

  void broadcast(MutableBytes data, int root);

 private:
  struct Leading {
    std::function<void()> own;
    std::function<void(int, std::string_view)> take;
    std::function<void()> decide;
    std::function<std::string(int)> reply;
  };
  struct Failure {
    ErrorKind kind;
    std::string message;
  };

  void lead(Round round, const Leading& steps);
  void open();
  std::optional<Failure> collect(const Leading& steps, std::optional<Failure> failure);
  void answer(const Leading& steps, const std::optional<Failure>& failure, bool is_last);

  std::string attend(const std::function<std::string()>& offer);
  std::optional<std::string> await_reply(const std::string& message);

  static std::optional<Failure> attempt(int rank, const std::function<void()>& work);
  bool poll(double seconds, const std::function<bool()>& ready);
  std::string absent_ranks();
  std::string key(std::string_view box, int rank) const;

  std::shared_ptr<Group> group_;
  std::string topic_;
  double timeout_;
  std::string id_;
  int round_ = 0;
};

}  // namespace torchcairn
