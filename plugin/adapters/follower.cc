#include "torchcairn/follower.h"

#include "adapters/follower.h"
#include "adapters/restoration.h"
#include "base/call_lock.h"
#include "base/parallel.h"
#include "serving/follower_core.h"

// Autocast keeps its casts of a tensor that requires gradients, however that changes.
void torchcairn::prepare_copies(const LiveState& one, const LiveState& other) {
  FollowerCore::check_apart(one, other);
  for (const LiveState* copy : {&one, &other}) {
    for (const LiveTensor& live : copy->tensors) {
      const at::Tensor& tensor = tensor_of(*live.array);
      if (tensor.requires_grad() && tensor.is_leaf()) tensor.set_requires_grad(false);
    }
  }
}

namespace torchcairn::detail {

struct Following::Parts {
  Parts(const std::string& run, std::array<State, 2> copies, FollowOptions options)
      : core(run, with_device_settled(std::move(options))), copies(std::move(copies)) {}

  // Steps are read on other threads, where "cuda" would mean another device.
  static FollowOptions with_device_settled(FollowOptions options) {
    options.device = device_named(options.device).str();
    return options;
  }

  bool refresh(FollowerCore::Occasion occasion) {
    const std::scoped_lock lock(turn);
    core.look(occasion);
    while (const std::optional<size_t> copy = core.next()) {
      std::exception_ptr failure;
      try {
        fill_from_run(core, copies.at(*copy));
      } catch (const std::exception&) {
        failure = std::current_exception();
      }
      if (core.finish(failure)) return true;
    }
    return false;
  }

  FollowerCore core;
  std::array<State, 2> copies;
  CallLock turn{"the follower"};
  std::shared_ptr<Task> polling;
};

Following::Following(const std::string& run, std::array<State, 2> copies, FollowOptions options)
    : parts_(std::make_unique<Parts>(run, std::move(copies), std::move(options))) {
  prepare_copies(describe(parts_->copies[0], Purpose::kRestore).live,
                 describe(parts_->copies[1], Purpose::kRestore).live);
  parts_->refresh(FollowerCore::Occasion::kStart);
  if (const std::optional<double> seconds = parts_->core.options().poll_seconds) {
    parts_->polling = Task::start([parts = parts_.get(), seconds = *seconds] {
      while (true) {
        sleep_unless_cancelled(seconds);
        parts->refresh(FollowerCore::Occasion::kPoll);
      }
    });
  }
}

Following::~Following() {
  if (!parts_->polling) return;
  parts_->polling->cancel();
  while (!parts_->polling->wait_for(1)) {
  }
}

Following::Ticket Following::acquire() {
  const auto [copy, step] = parts_->core.acquire();
  return {copy, step};
}

void Following::release(size_t copy) noexcept { parts_->core.switchboard().release(copy); }

bool Following::refresh() { return parts_->refresh(FollowerCore::Occasion::kAsked); }

std::optional<int64_t> Following::step() const { return parts_->core.switchboard().step(); }

bool Following::wait(int64_t step, double seconds) const {
  if (!parts_->polling) parts_->refresh(FollowerCore::Occasion::kAsked);
  return parts_->core.switchboard().wait_for_step(step, seconds);
}

}  // namespace torchcairn::detail
