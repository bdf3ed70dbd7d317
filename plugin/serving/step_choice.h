#pragma once

#include <deque>

#include "group/operation.h"
#include "serving/candidates.h"
#include "serving/tally.h"
#include "torchcairn/follow_options.h"

namespace torchcairn {

enum class Trigger : uint8_t {
  kStart,  // It is an error if the run has steps, and none of them can be served.
  kAsked,
  kPoll,  // A step that has failed is tried again ever more seldom.
};

enum class Verdict : uint8_t { kStay, kAgain, kSwitch };

// Which step of a run to read, and when all ranks switch to it. A search goes like this, on one
// thread at a time:
//
//   begin(trigger, step);
//   do {
//     look();
//     while (candidate = next()) finish(what the reading of it threw);
//   } while (agree(take) == Verdict::kAgain);
//
// Ranks that have read different steps agree on one, and read no other until all have it or one
// has failed. So they get there however quickly new steps come.
class StepChoice {
 public:
  using Take = std::function<void(const Candidate&)>;

  // Throws InvalidArgumentError, naming the option.
  StepChoice(const std::string& run, const FollowOptions& options, bool takes_foreign);

  const Location& run() const { return run_; }

  // With a number, only that step will do, and it is an error if that cannot be served.
  void begin(Trigger trigger, std::optional<int64_t> number);
  void look();
  // The candidate stays valid until finish(). From now on nothing counts as read.
  const Candidate* next();
  const Candidate& current() const { return untried_.at(0); }
  // The step may have been replaced since the look.
  void note_opened(const Summary& summary);
  void finish(const std::exception_ptr& failure, std::vector<std::string> unused = {});
  // In place of finish(), for a failure that is no fault of the step's.
  void put_off(const CheckpointError& error);
  // Collective, unless the trigger is a poll. `take` runs before next() can return again.
  Verdict agree(const Take& take);

  // Collective, from any thread, also during a poll: switches if all ranks have read the same.
  bool switch_if_read(const Take& take);
  // Collective. Whether all ranks say yes.
  bool all_want(bool wants);
  // Whether polls leave the switching to a caller, who has named a step.
  bool waits_for_caller();
  // After the last collective call.
  void close();

  // Keeps polls from reading another step. Throws why none has been read, if so.
  void hold();
  // So that the step that is served is read again.
  void forget_served();
  void forget_read();
  // For the thread that searches, between next() and finish(). Empty if none is served.
  std::string served_identity() const { return served_ ? served_->summary.identity() : ""; }

  // Both are thread-safe.
  std::optional<CheckpointError> last_error() const;
  void set_last_error(std::optional<CheckpointError> error);

 private:
  struct Refusal {
    int64_t pause = 1;  // In looks.
    int64_t next_try = 0;
  };

  static StepName name_of(const Candidate& candidate);
  bool has_read(const std::string& commit) const;
  std::vector<Candidate> find(const std::optional<StepName>& pinned,
                              const std::optional<Step>& served);
  void report_listing_failure(const CheckpointError& error);
  void queue(std::vector<Candidate> found);
  const Candidate* first_to_read();
  void refuse(const StepName& step, const Failure& failure);
  Ballot vote(const std::string& topic, bool is_searching);
  void switch_to_read(const Take& take);
  Value round(const std::string& topic, const Exchange<Value, Value>& steps);
  std::string what_serves() const;

  Location run_;
  std::shared_ptr<Group> group_;
  double timeout_;

  // Only for the thread that searches.
  Candidates candidates_;
  std::string listing_failure_;

  CallLock lock_{"the follower"};  // For all down to `rounds_`. A round holds it.
  Trigger trigger_ = Trigger::kStart;
  std::optional<int64_t> number_;
  bool waits_for_caller_ = false;
  int64_t looks_ = 0;
  int64_t rounds_left_ = 0;  // For this search.
  std::deque<Candidate> untried_;
  bool is_reading_ = false;
  std::optional<Candidate> read_;
  std::vector<std::string> unused_;
  std::optional<Step> served_;
  bool holds_served_ = false;  // So the step need not be read again.
  std::optional<StepName> pinned_;
  std::map<std::string, Refusal> refusals_;  // By commit.
  std::set<std::string> passed_over_;        // In this search.
  std::vector<Rejection> rejections_;        // That the other ranks have not heard of.
  std::optional<Failure> complaint_;         // The first failure of this search.
  std::string first_choice_;                 // The commit that the last look has found best.
  std::optional<GroupOperation> rounds_;

  mutable std::mutex error_mutex_;
  std::optional<CheckpointError> last_error_;
};

}  // namespace torchcairn
