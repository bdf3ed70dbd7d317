#pragma once

#include "serving/follower_core.h"

namespace torchcairn::test {

// A refresh that reads, as an adapter makes it. Says whether it has switched.
inline bool search(FollowerCore& follower, Trigger trigger, std::optional<int64_t> step,
                   const std::function<void(size_t copy, RestoreRequest&)>& fill) {
  follower.choice().begin(trigger, step);
  Verdict verdict = Verdict::kAgain;
  for (; verdict == Verdict::kAgain; verdict = follower.agree()) {
    follower.choice().look();
    while (const std::optional<size_t> copy = follower.next()) {
      RestoreRequest request{follower.restore_options()};
      std::exception_ptr failure;
      try {
        fill(*copy, request);
      } catch (const CheckpointError&) {
        failure = std::current_exception();
      }
      follower.finish(failure);
    }
  }
  return verdict == Verdict::kSwitch;
}

}  // namespace torchcairn::test
