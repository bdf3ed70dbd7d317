#pragma once

#include "restore/restore.h"
#include "serving/known_weights.h"
#include "serving/step_choice.h"
#include "serving/switchboard.h"

namespace torchcairn {

// All that a follower does, apart from describing its two copies of the model and applying results
// to them. If refresh_reads(), a refresh goes like this, on one thread at a time:
//
//   choice().begin(trigger, step);
//   do {
//     choice().look();
//     while (copy = next()) finish(what read(copy) and the applying of its results threw);
//   } while (agree() == Verdict::kAgain);
//
// Otherwise it is switch_if_read(). That, acquire(), switchboard() and options() are thread-safe.
class FollowerCore {
 public:
  // Throws InvalidArgumentError, naming the option.
  FollowerCore(const std::string& run, FollowOptions options);

  // Throws InvalidArgumentError if the copies share a tensor, or are shards and have no group.
  void check_copies(const LiveState& one, const LiveState& other) const;

  // Throws NotFoundError before the first switch, and InvalidArgumentError after a fork.
  Switchboard::Serving acquire();
  // For a copy that is leased, or on the thread that has switched to it.
  const ServedStep& step_in(size_t copy) const { return steps_.at(copy).value(); }
  Switchboard& switchboard() { return switchboard_; }
  StepChoice& choice() { return choice_; }
  const FollowOptions& options() const { return options_; }
  RestoreOptions restore_options() const;

  bool refresh_reads(bool names_step) const {
    return names_step || !options_.group || !options_.poll_seconds;
  }
  // The copy to fill with the next step that is worth a try, once no request uses it.
  std::optional<size_t> next();
  // `request` is made of restore_options(), and gets the keys that this chooses. An adapter that
  // knows the names which a library gives its tensors opens next_path() itself, as `other`.
  Restored read(const std::function<const LiveState&()>& describe, RestoreRequest& request,
                const SourceOpener& other = {});
  const std::string& next_path() { return choice_.current().location.path(); }
  void finish(const std::exception_ptr& failure) { choice_.finish(failure, std::move(unused_)); }
  Verdict agree();
  bool switch_if_read();

  // A wait for `step` refreshes for as long as this says so. It takes `seconds_left` if polls can
  // switch by themselves, and else a short pause.
  bool waits_on(int64_t step, double seconds_left);
  // For what the user's on_switch has thrown.
  void report_callback_failure(const std::exception_ptr& failure);

 private:
  StepChoice::Take switching(std::optional<ServedStep>& taken);
  void announce(const std::optional<ServedStep>& taken);

  FollowOptions options_;
  StepChoice choice_;
  Switchboard switchboard_;
  int process_;

  std::array<KnownWeights, 2> known_;
  HostCopy shards_;
  std::array<std::optional<ServedStep>, 2> steps_;
  size_t spare_ = 0;
  std::vector<std::string> unused_;  // By this rank, of the step that it is reading.
};

}  // namespace torchcairn
