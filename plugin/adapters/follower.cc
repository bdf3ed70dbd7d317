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

  void prepare() const {
    const Description one = describe(copies[0], Purpose::kRestore);
    const Description other = describe(copies[1], Purpose::kRestore);
    prepare_copies(one.live, other.live);
    if (!core.options().eval) return;
    for (const Description* copy : {&one, &other}) {
      for (const auto& evaluate : copy->evaluators) evaluate();
    }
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
  parts_->prepare();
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
  const size_t copy = parts_->core.acquire().copy;
  return {copy, parts_->core.step_in(copy)};
}

void Following::release(size_t copy) noexcept { parts_->core.switchboard().release(copy); }

bool Following::refresh() { return parts_->refresh(FollowerCore::Occasion::kAsked); }

std::optional<int64_t> Following::step() const { return parts_->core.switchboard().step(); }

std::optional<CheckpointError> Following::last_error() const { return parts_->core.last_error(); }

bool Following::wait(int64_t step, double seconds) const {
  if (!parts_->polling) parts_->refresh(FollowerCore::Occasion::kAsked);
  return parts_->core.switchboard().wait_for_step(step, seconds);
}

}  // namespace torchcairn::detail
