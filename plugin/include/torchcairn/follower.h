// Serves the weights of a run while it is being trained.
//
//   torchcairn::Follower follower(run, [] { return torch::jit::load("model.pt"); });
//   const auto model = follower.lease();
//   model->forward({input});
#pragma once

#include <array>

#include "torchcairn/follow_options.h"
#include "torchcairn/traits.h"

namespace torchcairn {
namespace detail {

// A Follower without the type of its model.
class TORCHCAIRN_API Following {
 public:
  struct Ticket {
    size_t copy = 0;
    ServedStep step;
  };

  Following(const std::string& run, std::array<State, 2> copies, FollowOptions options);
  ~Following();
  Following(const Following&) = delete;
  Following& operator=(const Following&) = delete;

  Ticket acquire();
  void release(size_t copy) noexcept;
  bool refresh(std::optional<int64_t> step);
  std::optional<int64_t> step() const;
  bool wait(int64_t step, double seconds) const;
  std::optional<CheckpointError> last_error() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace detail

// Keeps two copies of a model. Requests use one while each new step is read and verified into the
// other, and then the two change places. A step that is damaged, does not fit or is deleted
// meanwhile leaves the old weights serving, and is logged once as a warning.
//
// `Model` is a module holder, a torch::jit::Module, or a shared_ptr to a module or to an
// AOTIModelPackageLoader. Thread-safe. It puts the copies in evaluation mode. Requests must not
// change the weights.
//
// With a group, the constructor, refresh() and wait() are collective.
template <typename Model>
class Follower {
 public:
  // One step's weights, which stay as they are for as long as this lives, with its number, metadata
  // and assets. Keep it for one request: the step after the next has to wait for it. It must not
  // outlive the follower.
  class Lease : public ServedStep {
   public:
    Lease(Lease&& other) noexcept
        : ServedStep(other), owner_(std::exchange(other.owner_, nullptr)), copy_(other.copy_) {}
    Lease& operator=(Lease&& other) noexcept {
      std::swap<ServedStep>(*this, other);
      std::swap(owner_, other.owner_);
      std::swap(copy_, other.copy_);
      return *this;
    }
    ~Lease() {
      if (owner_ != nullptr) owner_->following_.release(copy_);
    }

    Model& operator*() const { return owner_->copies_.at(copy_); }
    decltype(auto) operator->() const {
      if constexpr (requires(Model& model) { model.operator->(); }) {
        return **this;
      } else {
        return &**this;
      }
    }

   private:
    friend Follower;
    Lease(Follower& owner, const detail::Following::Ticket& ticket)
        : ServedStep(ticket.step), owner_(&owner), copy_(ticket.copy) {}

    Follower* owner_;
    size_t copy_;
  };

  // `run` is a manager's directory or URL, or one checkpoint that is saved again and again. `make`
  // is called twice, and must return a new model each time. If the run has steps, this returns with
  // one of them serving, or throws why none can.
  Follower(const std::string& run, const std::function<Model()>& make, FollowOptions options = {})
      : copies_{make(), make()},
        following_(run, {State(copies_[0]), State(copies_[1])}, std::move(options)) {}

  // Never waits for a switch. Throws NotFoundError until the run has had a step.
  Lease lease() { return Lease(*this, following_.acquire()); }

  // The step that a lease would get now.
  std::optional<int64_t> step() const { return following_.step(); }
  // Says whether it serves `step` or a later one within `seconds`.
  bool wait(int64_t step = 0, double seconds = kDefaultTimeout) const {
    return following_.wait(step, seconds);
  }
  // Looks for a new step now, and says whether it has switched to one. Under a group that polls, it
  // reads nothing, and switches if all ranks have read the same step by now.
  bool refresh() { return following_.refresh({}); }
  // Switches to that step, or throws why it cannot. It stays there until the next refresh.
  bool refresh(int64_t step) { return following_.refresh(step); }
  // Why it has last passed over a step, or failed to look for one. A switch to the step that it
  // wants most clears it, and a look that succeeds clears the failure of the one before.
  std::optional<CheckpointError> last_error() const { return following_.last_error(); }

 private:
  std::array<Model, 2> copies_;
  detail::Following following_;
};

template <typename Make>
Follower(const std::string&, Make, FollowOptions = {}) -> Follower<std::invoke_result_t<Make>>;

}  // namespace torchcairn
