// One rank's end of an operation: its keys in the store, its heartbeat and its ways to wait.
//
// Rank 0 publishes a random id, under which all other keys live. So nothing counts operations, and
// neither a restarted job nor one that has timed out can meet its own old keys.
//
//   operation                the id, until the first round's messages are in
//   <id>/alive/<rank>        a heartbeat, while an operation takes long
//   <id>/<round>/in/<rank>   a message. Its rank erases it to say that it has read the verdict
//   <id>/<round>/verdict     how the round ended. The first to set it decides: rank 0 when it
//                            answers, or another rank when it gives up
//   <id>/<round>/out/<rank>  a reply for one rank alone
//
// Waiting is polling, since a blocking call would hold up the connection's other users.
#pragma once

#include "base/call_lock.h"
#include "base/language.h"
#include "group/heartbeat.h"
#include "group/store_thread.h"
#include "torchcairn/errors.h"

namespace torchcairn {

// Seconds after which a rank that has joined, or the store, counts as dead.
constexpr double kLongestSilence = 30;

enum class Round : uint8_t {
  kMore,       // Another follows at once.
  kLast,       // Rank 0 returns when all have their reply, since it may host the store and exit.
  kRecurring,  // A cheap one that stands alone. The ranks arrive anew for each.
};

// A message or verdict starts with one of these, or else is an encoded Failure.
constexpr char kSuccess = '\x7f';
constexpr char kOwnReplies = '\x7e';
constexpr char kGaveUp = '\x7d';  // An encoded Failure follows.

inline std::string every_rank_must_call() {
  return "Every rank must make this call; for one rank alone, " +
         spelt("pass local=True", "pass no group");
}

struct Failure {
  ErrorKind kind;
  std::string cause;
  std::string advice{};

  // What `work` threw, if anything. A `rank` of 0 or more is named in the message.
  static std::optional<Failure> of(const std::function<void()>& work, int rank = -1);
  static Failure decoded(std::string_view bytes);
  std::string encoded() const { return static_cast<char>(kind) + cause + '\0' + advice; }
  std::string message() const { return advice.empty() ? cause : cause + ". " + advice; }
  // Whether a rank is lost or the user has interrupted, so that no further call should be tried.
  bool ends_collective_work() const {
    return kind == ErrorKind::kGroup || kind == ErrorKind::kCancelled;
  }
  [[noreturn]] void raise() const { throw_error(kind, cause, advice); }
};

class Channel {
 public:
  static constexpr const char* kOperationKey = "torchcairn/operation";

  Channel(std::shared_ptr<Group> group, std::string topic, double timeout, double silence);
  ~Channel() { fall_silent(); }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  const std::string& topic() const { return topic_; }
  void set_topic(std::string topic) { topic_ = std::move(topic); }

  double timeout() const { return timeout_; }
  double silence() const { return std::min(silence_, timeout_); }
  double beat_interval() const { return std::min(silence() / 6, 1.0); }
  // How much longer than rank 0 the others wait, and how long it waits for them to read.
  double grace() const { return std::min(timeout_ / 2, 5.0); }
  // When to say that a rank has not arrived.
  double warning_time() const { return std::min(timeout_ / 4, 10.0); }

  // Starts the next round, and the heartbeat. Operations on one group share the key for their id,
  // so the first round of each holds the lock that this returns.
  std::unique_lock<CallLock> begin_round(Round round);
  bool is_first_round() const { return round_ == 0; }
  // Whether the other ranks may still be in their own code.
  bool ranks_are_arriving() const { return is_first_round() || kind_ == Round::kRecurring; }

  bool has_id() const { return !id_.empty(); }
  const std::string& id() const { return id_; }
  void set_id(std::string id);
  void fall_silent();

  std::string alive_key(int rank) const;
  std::string inbox_key(int rank) const;
  std::string outbox_key(int rank) const;
  std::string verdict_key(int rounds_ago = 0) const;

  // Throws the GroupError that names `ranks` as dead.
  [[noreturn]] void fail_for_silence(std::string_view ranks) const;

  // Runs job(group), which must own all that it uses. Throws GroupError if the store is lost.
  template <typename Job>
  auto call(Job job) {
    return call_within(silence(), std::move(job));
  }
  std::optional<std::string> get(std::string key);
  bool contains(std::string key);
  void set(std::string key, std::string value);
  std::optional<std::string> set_if_absent(std::string key, std::string value);
  // Neither waits nor fails.
  void erase(std::string key);
  // Waits for the erasures, but does not fail.
  void flush() noexcept;
  bool broadcast(MutableBytes data, int root);
  // For a job that waits for the other ranks.
  void call_collective(const std::function<void(Group&)>& job);

  // Calls ready(seconds waited) until it says yes. Throws CancelledError.
  void poll(const std::function<bool(double)>& ready) const;

  // Says whether these ranks read the verdict within the grace. It does not fail.
  bool await_readers(int first, int end) noexcept;
  // The same for the ranks below this one in a tree, each of which first waits for its own.
  bool await_subtree() noexcept;

 private:
  template <typename Job>
  auto call_within(double patience, Job job) {
    try {
      return store_.call(patience, std::move(job));
    } catch (const CheckpointError&) {
      throw;
    } catch (const std::exception& error) {
      report_lost_store(error.what());
    }
  }
  [[noreturn]] void report_lost_store(std::string_view reason) const;
  void start_heartbeat();

  int rank_;
  int size_;
  std::string topic_;
  double timeout_;
  double silence_;
  std::string id_;
  int64_t round_ = -1;
  Round kind_ = Round::kMore;
  std::shared_ptr<CallLock> opening_;
  std::shared_ptr<Heartbeat> heartbeat_ = std::make_shared<Heartbeat>();
  StoreThread store_;
};

}  // namespace torchcairn
