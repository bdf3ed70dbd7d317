#pragma once

#include <deque>
#include <mutex>

#include "checkpoint/restore.h"
#include "serving/candidates.h"
#include "serving/known_weights.h"
#include "serving/switchboard.h"
#include "torchcairn/follow_options.h"

namespace torchcairn {

// All that a follower does, apart from describing its two copies of the model and applying results
// to them. A refresh goes like this, on one thread at a time:
//
//   look(occasion);
//   while (copy = next()) finish(what read(copy) and the applying of its results threw);
//
// acquire(), last_error(), switchboard() and options() are thread-safe.
class FollowerCore {
 public:
  enum class Occasion : uint8_t {
    kStart,  // next() throws if the run has steps, and none of them can be served.
    kAsked,
    kPoll,  // A step that has failed is tried again ever more seldom.
  };

  // Throws InvalidArgumentError, naming the option.
  FollowerCore(const std::string& run, FollowOptions options);

  // Throws InvalidArgumentError if the copies share a tensor.
  static void check_apart(const LiveState& one, const LiveState& other);

  // Throws NotFoundError before the first switch, and InvalidArgumentError after a fork.
  Switchboard::Serving acquire();
  // For a copy that is leased, or on the thread that refreshes.
  const ServedStep& step_in(size_t copy) const { return steps_.at(copy).value(); }
  std::optional<CheckpointError> last_error() const;
  Switchboard& switchboard() { return switchboard_; }
  const FollowOptions& options() const { return options_; }
  RestoreOptions restore_options() const;

  void look(Occasion occasion);
  // The copy to fill with the next step that is worth a try, once no request uses it.
  std::optional<size_t> next();
  // `request` is made of restore_options(), and gets the keys that this chooses. An adapter that
  // knows the names which a library gives its tensors opens next_path() itself, as `other`.
  Restored read(const std::function<const LiveState&()>& describe, RestoreRequest& request,
                const SourceOpener& other = {});
  const std::string& next_path() const { return untried_.at(0).location.path(); }
  // Switches, or reports the failure. Says whether it has switched.
  bool finish(const std::exception_ptr& failure);
  // For what the user's on_switch has thrown.
  void report_callback_failure(const std::exception_ptr& failure);

 private:
  struct Refusal {
    int64_t pause = 1;  // In looks.
    int64_t next_try = 0;
  };

  void refuse(const Candidate& candidate, const CheckpointError& error);
  std::string what_serves() const;
  void set_last_error(std::optional<CheckpointError> error);

  Location run_;
  FollowOptions options_;
  Switchboard switchboard_;
  int process_;

  Candidates candidates_;
  std::optional<Step> served_;
  std::array<KnownWeights, 2> known_;
  std::array<std::optional<ServedStep>, 2> steps_;
  mutable std::mutex error_mutex_;
  std::optional<CheckpointError> last_error_;
  std::map<std::string, Refusal> refusals_;  // By commit.
  std::string listing_failure_;
  int64_t looks_ = 0;

  Occasion occasion_ = Occasion::kStart;
  std::deque<Candidate> untried_;
  size_t spare_ = 0;
  std::optional<CheckpointError> first_failure_;
  std::string first_choice_;  // The commit that the last look has found best.
};

}  // namespace torchcairn
