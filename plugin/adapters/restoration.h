#pragma once

#include "adapters/describer.h"

namespace torchcairn {

class FollowerCore;

// One restore of a State: give describer() and request() to the core, and its result to finish().
class StateRestoration {
 public:
  StateRestoration(State state, RestoreOptions options)
      : state_(std::move(state)), options_(std::move(options)) {}

  // Throws MismatchError unless all of `saved` fits all of the state. It changes nothing.
  void check(const State& saved);

  std::function<const LiveState&()> describer();
  RestoreRequest request();
  // Hands the results to the live objects.
  Status finish(Restored restored) const;

 private:
  void review(Match& match) const;
  void apply(const Restored& restored) const;

  State state_;
  RestoreOptions options_;
  std::optional<Description> description_;
};

// FollowerCore::read() into a State, with the applying of its results.
void fill_from_run(FollowerCore& follower, const State& model);

}  // namespace torchcairn
