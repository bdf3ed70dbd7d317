#include "adapters/ownership.h"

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

thread_local SharingScope* sharing_scope = nullptr;

// Results share containers only, so for a leaf nothing else can tell that it was one object.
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

SharingScope::SharingScope() : outer_(std::exchange(sharing_scope, this)) {}
SharingScope::~SharingScope() { sharing_scope = outer_; }

detail::Sharing SharingScope::find(const State& saved, const std::type_info& type,
                                   std::shared_ptr<void> live) {
  if (const auto known = objects_.find({&saved.contents(), type}); known != objects_.end())
    return {known->second, true};
  if (!live) return {};
  if (const auto source = sources_.find({live.get(), type}); source != sources_.end())
    return may_be_one(source->second, saved) ? detail::Sharing{live, true} : detail::Sharing();
  note(saved, type, live);
  return {std::move(live)};
}

void SharingScope::note(const State& saved, const std::type_info& type,
                        std::shared_ptr<void> object) {
  if (sources_.emplace(std::pair(object.get(), std::type_index(type)), saved).second)
    objects_.emplace(std::pair(&saved.contents(), std::type_index(type)), std::move(object));
}

State detail::shared(State inside, std::shared_ptr<const void> object, const std::type_info& type) {
  return State::of({.now = [inside = std::move(inside)] { return inside; },
                    .owner = std::move(object),
                    .shared_as = &type});
}

detail::Sharing detail::find_sharing(const State& saved, const std::type_info& type,
                                     std::shared_ptr<void> live) {
  return sharing_scope->find(saved, type, std::move(live));
}

void detail::note_made(const State& saved, const std::type_info& type,
                       std::shared_ptr<void> object) {
  sharing_scope->note(saved, type, std::move(object));
}

}  // namespace torchcairn
