#include "torchcairn/follower.h"

#include "adapters/follower.h"
#include "adapters/restoration.h"
#include "base/call_lock.h"
#include "base/parallel.h"
#include "base/stopwatch.h"

// Autocast keeps its casts of a tensor that requires gradients, however that changes.
void torchcairn::prepare_copies(const FollowerCore& follower, const LiveState& one,
                                const LiveState& other) {
  follower.check_copies(one, other);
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
    prepare_copies(core, one.live, other.live);
    if (!core.options().eval) return;
    for (const Description* copy : {&one, &other}) {
      for (const auto& evaluate : copy->evaluators) evaluate();
    }
  }

  bool search(Trigger trigger, std::optional<int64_t> step = {}) {
    const std::scoped_lock lock(turn);
    core.choice().begin(trigger, step);
    Verdict verdict = Verdict::kAgain;
    for (; verdict == Verdict::kAgain; verdict = core.agree()) {
      core.choice().look();
      while (const std::optional<size_t> copy = core.next()) core.finish(fill(*copy));
    }
    return verdict == Verdict::kSwitch;
  }

  std::exception_ptr fill(size_t copy) {
    try {
      fill_from_run(core, copies.at(copy));
      return nullptr;
    } catch (const std::exception&) {
      return std::current_exception();
    }
  }

  bool refresh(std::optional<int64_t> step) {
    return core.refresh_reads(step.has_value()) ? search(Trigger::kAsked, step)
                                                : core.switch_if_read();
  }

  FollowerCore core;
  std::array<State, 2> copies;
  CallLock turn{"the follower"};
  std::shared_ptr<Task> polling;
};

Following::Following(const std::string& run, std::array<State, 2> copies, FollowOptions options)
    : parts_(std::make_unique<Parts>(run, std::move(copies), std::move(options))) {
  parts_->prepare();
  parts_->search(Trigger::kStart);
  if (const std::optional<double> seconds = parts_->core.options().poll_seconds) {
    parts_->polling = Task::start([parts = parts_.get(), seconds = *seconds] {
      while (true) {
        sleep_unless_cancelled(seconds);
        parts->search(Trigger::kPoll);
      }
    });
  }
}

Following::~Following() {
  if (parts_->polling) parts_->polling->cancel();
  while (parts_->polling && !parts_->polling->wait_for(1)) {
  }
  Failure::of([this] { parts_->core.choice().close(); });  // A fork may have left it busy.
}

Following::Ticket Following::acquire() {
  const size_t copy = parts_->core.acquire().copy;
  return {copy, parts_->core.step_in(copy)};
}

void Following::release(size_t copy) noexcept { parts_->core.switchboard().release(copy); }

bool Following::refresh(std::optional<int64_t> step) { return parts_->refresh(step); }

std::optional<int64_t> Following::step() const { return parts_->core.switchboard().step(); }

std::optional<CheckpointError> Following::last_error() const {
  return parts_->core.choice().last_error();
}

bool Following::wait(int64_t step, double seconds) const {
  FollowerCore& core = parts_->core;
  if (!parts_->polling) parts_->refresh({});
  for (const Stopwatch waited; core.waits_on(step, seconds - waited.seconds());)
    parts_->refresh({});
  return core.switchboard().step() >= step;
}

}  // namespace torchcairn::detail
