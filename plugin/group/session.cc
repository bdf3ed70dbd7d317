#include "group/session.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "base/log.h"
#include "base/parallel.h"
#include "base/stopwatch.h"
#include "base/text.h"

namespace torchcairn {
namespace {

constexpr const char* kSessionKey = "torchcairn/session";
constexpr std::string_view kInbox = "in";
constexpr std::string_view kOutbox = "out";

// A message's first byte is this, or the kind of the error that the rest describes.
constexpr char kSuccess = '\x7f';

// How much longer than rank 0 the others wait, so that its verdict reaches them.
double grace(double timeout) { return std::min(timeout / 2, 5.0); }

std::string failure_message(ErrorKind kind, const std::string& text) {
  return static_cast<char>(kind) + text;
}

// The store's own exceptions mean that it cannot be reached.
auto through_store(const std::string& topic, const auto& work) {
  try {
    return work();
  } catch (const CheckpointError&) {
    throw;
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    throw GroupError(cat("lost the group's store during the ", topic,
                         ". Its host, usually rank 0, ",
                         "has probably died: ", text.substr(0, text.find('\n'))));
  }
}

}  // namespace

Session::Session(std::shared_ptr<Group> group, std::string topic, double timeout)
    : group_(std::move(group)), topic_(std::move(topic)), timeout_(timeout) {
  if (!(timeout > 0)) throw InvalidArgumentError(cat("timeout must be above 0, not ", timeout));
}

void Session::all(Round round, const std::function<void()>& work) {
  exchange<Value, Value>(round, {.offer = [&] {
                           work();
                           return Value();
                         }});
}

Value Session::from_first(Round round, const std::function<Value()>& work) {
  Value result;
  return exchange<Value, Value>(round, {.offer = [] { return Value(); },
                                        .decide = [&] { result = work(); },
                                        .reply = [&](int) { return result; }});
}

void Session::broadcast(MutableBytes data, int root) {
  if (size() == 1 || through_store(topic_, [&] { return group_->broadcast(data, root); })) return;
  Value held;
  const auto offer = [&] {
    return Value(
        std::string_view(reinterpret_cast<char*>(data.data()), rank() == root ? data.size() : 0));
  };
  const auto take = [&](int from, Value bytes) {
    if (from == root) held = std::move(bytes);
  };
  const auto received = exchange<Value, Value>(
      Round::kMore, {.offer = offer, .take = take, .reply = [&](int) { return held; }});
  std::memcpy(data.data(), received.as_string().data(),
              std::min(data.size(), received.as_string().size()));
}

std::optional<Session::Failure> Session::attempt(int rank, const std::function<void()>& work) {
  const std::string who = rank < 0 ? "" : cat("rank ", rank, ": ");
  try {
    work();
    return std::nullopt;
  } catch (const CheckpointError& error) {
    return Failure{error.kind(), cat(who, error.message())};
  } catch (const std::exception& error) {
    return Failure{ErrorKind::kOther, cat(who, error.what())};
  }
}

std::string Session::key(std::string_view box, int rank) const {
  return cat("torchcairn/", id_, "/", round_, "/", box, "/", rank);
}

std::string Session::absent_ranks() {
  if (id_.empty()) return "rank 0";
  std::vector<std::string> absent;
  for (int other = 1; other < size(); ++other) {
    if (!group_->contains(key(kInbox, other))) absent.push_back(cat(other));
  }
  if (absent.empty()) return "rank 0";
  return (absent.size() == 1 ? "rank " : "ranks ") + join_first(absent, 16);
}

bool Session::poll(double seconds, const std::function<bool()>& ready) {
  const Stopwatch waited;
  bool warned = round_ > 0 || seconds < timeout_;
  while (!ready()) {
    throw_if_cancelled();
    if (waited.seconds() >= seconds) return false;
    if (!warned && waited.seconds() >= std::min(timeout_ / 4, 10.0)) {
      warned = true;
      log_warning(cat("rank ", rank(), " is waiting for ", absent_ranks(), " to join the ", topic_,
                      ". Every rank must make this call; for one rank alone, pass local=True"));
    }
    std::this_thread::sleep_for(
        std::chrono::duration<double>(std::clamp(waited.seconds() / 8, 1e-4, 0.05)));
  }
  return true;
}

void Session::lead(Round round, const Leading& steps) {
  if (size() == 1) {
    steps.own();
    steps.decide();
    return;
  }
  std::optional<Failure> failure;
  through_store(topic_, [&] {
    if (round_ == 0) open();
    failure = collect(steps, attempt(0, steps.own));
    if (round_ == 0) group_->erase(kSessionKey);
    if (!failure) failure = attempt(0, steps.decide);
    answer(steps, failure, round == Round::kLast);
  });
  ++round_;
  if (failure) throw_error(failure->kind, failure->message);
}

void Session::open() {
  if (const std::optional<std::string> abandoned = group_->get(kSessionKey)) {
    id_ = *abandoned;
    for (int other = 1; other < size(); ++other) group_->erase(key(kInbox, other));
  }
  id_ = random_hex(16);
  group_->set(kSessionKey, id_);
}

// Waits for all ranks even after a failure, so that none is still writing when rank 0 cleans up.
std::optional<Session::Failure> Session::collect(const Leading& steps,
                                                 std::optional<Failure> failure) {
  int next = 1;
  const auto take = [&](std::string_view message) {
    if (message[0] != kSuccess)
      throw_error(static_cast<ErrorKind>(message[0]), std::string(message.substr(1)));
    const std::string_view topic = message.substr(1, message.find('\0') - 1);
    if (topic != topic_) {
      throw GroupError(cat("rank ", next, " is in the ", topic, ", but rank 0 is in the ", topic_,
                           ". All ranks must make the same call"));
    }
    steps.take(next, message.substr(topic.size() + 2));
  };
  const auto all_arrived = [&] {
    for (; next < size(); ++next) {
      const std::optional<std::string> message = group_->get(key(kInbox, next));
      if (!message) return false;
      if (!failure) failure = attempt(-1, [&] { take(*message); });
    }
    return true;
  };
  try {
    if (poll(timeout_, all_arrived) || failure) return failure;
  } catch (const CancelledError&) {
    return Failure{ErrorKind::kCancelled, "rank 0: interrupted"};
  }
  return Failure{
      ErrorKind::kGroup,
      cat(absent_ranks(), round_ == 0 ? " did not join the " : " did not finish the ", topic_,
          " within ", timeout_, " s. ",
          round_ == 0 ? "Every rank must make this call; for one rank alone, pass local=True"
                      : "It has died, or needs a longer timeout")};
}

void Session::answer(const Leading& steps, const std::optional<Failure>& failure, bool is_last) {
  std::vector<int> waiting;
  for (int other = 1; other < size(); ++other) {
    const bool present = !failure || group_->contains(key(kInbox, other));
    if (present) waiting.push_back(other);
    // A rank that is merely late in a later round knows the id, and will find its reply.
    if (!present && round_ == 0) continue;
    group_->set(key(kOutbox, other), failure ? failure_message(failure->kind, failure->message)
                                             : kSuccess + steps.reply(other));
  }
  if (!failure && !is_last) return;
  // This process may host the store, and may exit as soon as it returns.
  const Stopwatch waited;
  for (const int other : waiting) {
    while (group_->contains(key(kOutbox, other)) && waited.seconds() < grace(timeout_)) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
}

std::string Session::attend(const std::function<std::string()>& offer) {
  std::string message;
  if (const auto failure = attempt(rank(), [&] { message = kSuccess + topic_ + '\0' + offer(); })) {
    message = failure_message(failure->kind, failure->message);
  }
  const std::string reply = through_store(topic_, [&] {
    std::optional<std::string> received;
    const std::optional<Failure> failure = attempt(-1, [&] { received = await_reply(message); });
    const std::string absent = received ? "" : absent_ranks();
    group_->erase(key(kInbox, rank()));
    if (failure) throw_error(failure->kind, failure->message);
    if (!received) {
      throw GroupError(cat("no word from rank 0 ",
                           absent == "rank 0" ? "" : cat("or ", absent, " "), "within ", timeout_,
                           " s in the ", topic_,
                           ". It has died, or needs a longer timeout, or is not making this call; ",
                           "for one rank alone, pass local=True"));
    }
    group_->erase(key(kOutbox, rank()));
    return *received;
  });
  ++round_;
  if (reply[0] != kSuccess) throw_error(static_cast<ErrorKind>(reply[0]), reply.substr(1));
  return reply.substr(1);
}

std::optional<std::string> Session::await_reply(const std::string& message) {
  std::optional<std::string> reply;
  const auto answered = [&] {
    // In this order: rank 0 may open its next session right after it has answered.
    const auto session = round_ == 0 ? group_->get(kSessionKey) : std::nullopt;
    if (!id_.empty()) reply = group_->get(key(kOutbox, rank()));
    if (!reply && session && *session != id_) {
      if (!id_.empty()) group_->erase(key(kInbox, rank()));
      id_ = *session;
      group_->set(key(kInbox, rank()), message);
    }
    return reply.has_value();
  };
  through_store(topic_, [&] {
    if (round_ > 0) group_->set(key(kInbox, rank()), message);
    poll(timeout_ + grace(timeout_), answered);
  });
  return reply;
}

}  // namespace torchcairn
