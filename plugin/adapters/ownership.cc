#include "adapters/ownership.h"

#include <ATen/CPUGeneratorImpl.h>

#include <mutex>

#include "base/process_local.h"

namespace torchcairn {
namespace {

// All States hold an object through one of these, so they count as one of its owners.
struct Keeper {
  std::shared_ptr<const void> owner;
  std::function<size_t()> uses;
};

struct Keepers {
  std::mutex mutex;
  std::unordered_map<const void*, std::weak_ptr<const Keeper>> by_object;
  size_t size_to_sweep = 0;
};

std::shared_ptr<const Keeper> keeper_for(Keeper wanted) {
  auto& keepers = process_local<Keepers>();
  const std::scoped_lock lock(keepers.mutex);
  if (keepers.by_object.size() > keepers.size_to_sweep) {
    std::erase_if(keepers.by_object, [](const auto& entry) { return entry.second.expired(); });
    keepers.size_to_sweep = 2 * keepers.by_object.size();
  }
  std::weak_ptr<const Keeper>& known = keepers.by_object[wanted.owner.get()];
  std::shared_ptr<const Keeper> keeper = known.lock();
  if (!keeper) known = keeper = std::make_shared<const Keeper>(std::move(wanted));
  return keeper;
}

thread_local FittingPass* current_pass = nullptr;

// Python stores a number or a tensor under each of its keys, also if they are one object.
bool may_be_one(const State& a, const State& b) {
  if (detail::is_value(a) && detail::is_value(b)) return a.value() == b.value();
  return a.is_tensor() && b.is_tensor() && a.tensor().is_same(b.tensor());
}

}  // namespace

State shared_with_program(State inside, std::shared_ptr<const void> owner,
                          std::function<size_t()> uses, bool has_variable) {
  const auto keeper = keeper_for({std::move(owner), std::move(uses)});
  const auto is_stale = [keeper] { return keeper->uses() == 1; };
  return State::of({.now = [inside = std::move(inside)] { return inside; },
                    .owner = keeper,
                    .is_stale = has_variable ? is_stale : std::function<bool()>()});
}

State State::sharing(const std::shared_ptr<const void>& owner, bool has_variable) const {
  const auto uses = [weak = std::weak_ptr(owner)] { return static_cast<size_t>(weak.use_count()); };
  return shared_with_program(*this, owner, uses, has_variable);
}

FittingPass::FittingPass(bool is_trial, bool casts)
    : outer_(std::exchange(current_pass, this)), is_trial_(is_trial), casts_(casts) {
  if (is_trial) generator_state_ = generator_state(at::detail::getDefaultCPUGenerator());
}

FittingPass::~FittingPass() {
  current_pass = outer_;
  if (is_trial_ && has_made_modules_)
    set_generator_state(at::detail::getDefaultCPUGenerator(), generator_state_);
}

FittingPass& FittingPass::current() { return *current_pass; }

FittingPass::SavedObject FittingPass::identity_of(const State& saved, const std::type_info& type) {
  const VertexId origin = saved.contents().vertex.origin;
  return {origin == kNoId ? &saved.contents() : nullptr, origin, type};
}

detail::Sharing FittingPass::find(const State& saved, const std::type_info& type,
                                  std::shared_ptr<void> live) {
  if (const auto known = objects_.find(identity_of(saved, type)); known != objects_.end())
    return {known->second, true};
  if (!live) return {};
  if (const auto source = sources_.find({live.get(), type}); source != sources_.end())
    return may_be_one(source->second, saved) ? detail::Sharing{live, true} : detail::Sharing();
  note(saved, type, live);
  return {std::move(live)};
}

void FittingPass::note(const State& saved, const std::type_info& type,
                       std::shared_ptr<void> object) {
  if (sources_.emplace(std::pair(object.get(), std::type_index(type)), saved).second)
    objects_.emplace(identity_of(saved, type), std::move(object));
}

State detail::shared(State inside, std::shared_ptr<const void> object, const std::type_info& type) {
  return State::of({.now = [inside = std::move(inside)] { return inside; },
                    .owner = std::move(object),
                    .shared_as = &type});
}

detail::Sharing detail::find_sharing(const State& saved, const std::type_info& type,
                                     std::shared_ptr<void> live) {
  return current_pass->find(saved, type, std::move(live));
}

void detail::note_made(const State& saved, const std::type_info& type,
                       std::shared_ptr<void> object) {
  current_pass->note(saved, type, std::move(object));
}

}  // namespace torchcairn
