#include "training/state_watch.h"

#include <algorithm>
#include <unordered_map>

#include "engine/non_finite.h"
#include "graph/keys.h"

namespace torchcairn {
namespace {

constexpr size_t kMostWatched = 1024;
constexpr size_t kMostSampled = 6;
constexpr size_t kMostSampledStatistics = 3;
constexpr size_t kRunsInEach = 32;

// Up to `most` of them, with the first and the last.
template <typename T>
std::vector<T> spread_over(const std::vector<T>& all, size_t most) {
  if (all.size() <= most) return all;
  std::vector<T> some;
  for (size_t i = 0; i < most; ++i) some.push_back(all[i * (all.size() - 1) / (most - 1)]);
  return some;
}

const Array* first_part_of(const Array& array) {
  const Array* first = nullptr;
  array.for_each_part([&](const Array& part) {
    if (first == nullptr && part.address() != nullptr) first = &part;
  });
  return first;
}

// The keys are views of `keys`.
std::unordered_map<std::string_view, const Array*> first_parts_by_key(const LiveState& state,
                                                                      const KeyIndex& keys) {
  std::unordered_map<std::string_view, const Array*> by_key;
  for (const TensorId tensor : keys.tensors())
    by_key[keys.key_of(tensor)] = first_part_of(*state.tensors[tensor].array);
  return by_key;
}

}  // namespace

void StateWatch::pick(const LiveState& state, const std::vector<std::string>& exclude) {
  const KeyIndex keys(state.graph, {.choose_rank = own_rank});
  std::vector<std::string> excluded = exclude;
  std::ranges::copy(state.excluded, std::back_inserter(excluded));
  const Selection saved({}, std::move(excluded));
  std::vector<TensorId> tensors;
  std::ranges::copy_if(keys.tensors(), std::back_inserter(tensors),
                       [&](TensorId it) { return saved.takes_leaf(keys.key_of(it)); });
  picked_.clear();
  for (const TensorId tensor : spread_over(tensors, kMostWatched))
    picked_.emplace_back(tensor, keys.key_of(tensor));
}

void StateWatch::watch(const LiveState& state, const std::vector<std::string>& exclude) {
  if (state.tensors.size() == tensor_count_ && !has_lost_some_) return;
  if (!state.sketch) {
    pick(state, exclude);
  } else if (state.sketch->hash != picked_from_ || state.tensors.size() != tensor_count_) {
    LiveState drawn = state;  // The save is to find its plan by the sketch.
    drawn.draw_sketch();
    pick(drawn, exclude);
  }
  picked_from_ = state.sketch ? state.sketch->hash : "";
  watched_.clear();
  std::vector<size_t> trained;
  std::vector<size_t> others;
  std::vector<size_t> statistics;
  for (const auto& [tensor, key] : picked_) {
    const Array* part = first_part_of(*state.tensors[tensor].array);
    std::unique_ptr<WeakArray> array = part != nullptr ? part->weak() : nullptr;
    const TensorTraits& traits = state.graph.tensors[tensor].traits;
    if (!array || traits.lent) continue;
    const bool is_trained =
        traits.parameter ? !traits.frozen : !traits.buffer && is_named_like_weights(key);
    (is_trained ? trained : others).push_back(watched_.size());
    if (traits.buffer && is_named_like_weights(key)) statistics.push_back(watched_.size());
    watched_.push_back({key, std::move(array), part->dtype(), is_trained});
  }
  sampled_ = spread_over(trained.empty() ? others : trained, kMostSampled);
  // Weight averaging ends by renewing these alone.
  if (!trained.empty())
    std::ranges::copy(spread_over(statistics, kMostSampledStatistics),
                      std::back_inserter(sampled_));
  tensor_count_ = state.tensors.size();
  has_lost_some_ = false;
  samples_.reset();
}

void StateWatch::mark() {
  samples_.reset();
  for (Watched& watched : watched_) {
    watched.version = watched.array->version();
    has_lost_some_ |= !watched.version;
  }
  in_samples_.clear();
  std::vector<std::shared_ptr<const Array>> held;
  std::vector<const Array*> arrays;
  for (const size_t place : sampled_) {
    if (!held.emplace_back(watched_[place].array->bytes())) continue;
    arrays.push_back(held.back().get());
    in_samples_.push_back(place);
  }
  samples_.emplace(arrays, kRunsInEach).hold_back_caller();
}

bool StateWatch::sees_nan() const {
  std::vector<std::shared_ptr<const Array>> held;
  std::vector<const Array*> arrays;
  std::unordered_map<const Array*, DType> dtypes;
  for (const size_t place : sampled_) {
    if (!held.emplace_back(watched_[place].array->bytes())) continue;
    dtypes[arrays.emplace_back(held.back().get())] = watched_[place].dtype;
  }
  NonFinite found;
  Samples(arrays, kRunsInEach).for_each([&](const Sample& sample, const std::byte* first) {
    count_non_finite({first, sample.bytes()}, dtypes.at(sample.array), found);
  });
  return found.has_nan;
}

std::optional<std::string> StateWatch::changed_key(const LiveState& now) {
  const KeyIndex keys(now.graph, {.choose_rank = own_rank});
  const auto by_key = first_parts_by_key(now, keys);
  // Like a plain value, a C++ variable may have been assigned at any time since the last save.
  std::vector<std::string> variables;
  for (const KeyEntry& entry : keys.entries()) {
    if (now.graph.vertices[entry.vertex].traits.makes_objects) variables.push_back(entry.key);
  }
  const Selection others({}, std::move(variables));
  for (const Watched& watched : watched_) {
    if (!watched.version) continue;
    if (watched.array->version() != watched.version) return watched.key;
    if (others.of(watched.key) == Selected::kNo) continue;
    // A mere look leaves out what an object, such as a loader, gives only when it is asked.
    const auto found = by_key.find(watched.key);
    const auto holds_it = [&](const Edge& edge) { return is_under(watched.key, edge.name); };
    const bool is_there = found == by_key.end()
                              ? std::ranges::any_of(now.graph.vertices[kRoot].children, holds_it)
                              : found->second != nullptr && watched.array->is_of(*found->second);
    if (!is_there) return watched.key;
  }
  for (const size_t place : in_samples_) {
    if (samples_ && !watched_[place].array->bytes()) return watched_[place].key;
  }
  return first_difference();
}

bool StateWatch::has_sampled_weights() const {
  return samples_ && !in_samples_.empty() && watched_[in_samples_[0]].is_trained;
}

std::optional<std::string> StateWatch::rewritten_key() {
  return has_sampled_weights() ? first_difference() : std::nullopt;
}

std::optional<std::string> StateWatch::rewritten_key(const LiveState& now) {
  if (!has_sampled_weights()) return std::nullopt;
  LiveState drawn = now;
  if (drawn.sketch) drawn.draw_sketch();
  const KeyIndex keys(drawn.graph, {.choose_rank = own_rank});
  const auto by_key = first_parts_by_key(drawn, keys);
  std::vector<std::shared_ptr<const Array>> arrays;
  for (const size_t place : in_samples_) {
    const auto found = by_key.find(watched_[place].key);
    const auto weak = found != by_key.end() && found->second ? found->second->weak() : nullptr;
    if (!arrays.emplace_back(weak ? weak->bytes() : nullptr)) return watched_[place].key;
  }
  return first_difference(arrays);
}

bool StateWatch::is_untrained() {
  if (std::ranges::none_of(watched_, &Watched::is_trained)) return false;
  const std::optional<std::string> rewritten = first_difference();
  return std::ranges::all_of(watched_, [&](const Watched& it) {
    return !it.is_trained ||
           (it.version && it.array->version() == it.version && it.key != rewritten);
  });
}

std::optional<std::string> StateWatch::first_difference() {
  std::vector<std::shared_ptr<const Array>> arrays;
  for (const size_t place : in_samples_) arrays.push_back(watched_[place].array->bytes());
  return first_difference(arrays);
}

std::optional<std::string> StateWatch::first_difference(
    std::span<const std::shared_ptr<const Array>> arrays) {
  if (!samples_) return std::nullopt;
  std::vector<const Array*> pointers;
  for (const auto& array : std::span(arrays.begin(), std::ranges::find(arrays, nullptr)))
    pointers.push_back(array.get());
  Samples later(pointers, kRunsInEach);
  const std::optional<size_t> changed = samples_->first_difference(later);
  if (!changed || *changed >= pointers.size()) return std::nullopt;
  return watched_[in_samples_[*changed]].key;
}

}  // namespace torchcairn
