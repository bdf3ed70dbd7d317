#include "engine/change_watch.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <unordered_map>

#include "base/text.h"
#include "graph/keys.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A step may change only one in a hundred bfloat16 weights, so a state of few arrays gets many runs
// in each. Every run costs the caller a miss of the cache.
size_t runs_in_each_of(size_t arrays) {
  constexpr size_t kRunsInAll = 8192;
  return std::clamp<size_t>(kRunsInAll / (arrays + 1), 3, 256);
}

[[noreturn]] void report_change(std::string_view key) {
  throw ConflictError(formatted(
      "{} changed while it was being copied, so nothing was saved. With overlap, call "
      "wait_for_snapshot() before anything but an optimizer's step changes a parameter. If a "
      "forward pass does, leave overlap out",
      key_text(key)));
}

bool agrees_with_memory(const Sample& sample, const std::byte* sampled) {
  const auto* first = static_cast<const std::byte*>(sample.array->address());
  for (size_t run = 0; run < sample.count; ++run, sampled += sample.run) {
    if (std::memcmp(first + run * sample.step, sampled, sample.run) != 0) return false;
  }
  return true;
}

// Compares the first element of each run that lies in the slice.
bool agrees_with_copy(const Sample& sample, const std::byte* sampled, const Snapshot& snapshot,
                      size_t index) {
  const TensorSlice& slice = snapshot.slices()[index];
  const Array& array = *slice.array;
  const std::optional<Footprint> footprint = array.footprint();
  if (!footprint || slice.stored_dtype != array.dtype() || array.dtype() == DType::kBool)
    return true;
  const size_t size = element_size(array.dtype());
  Shape point(array.shape().size());
  std::array<std::byte, 16> copied{};
  for (size_t run = 0; run < sample.count; ++run) {
    const auto offset = static_cast<int64_t>(run * sample.step / size);
    bool is_inside = true;
    for (size_t axis = 0; axis < point.size(); ++axis) {
      const int64_t length = array.shape()[axis];
      point[axis] = length == 1 ? 0 : offset / footprint->strides[axis] % length;
      point[axis] -= slice.local_origin[axis];
      is_inside &= point[axis] >= 0 && point[axis] < slice.box.shape[axis];
    }
    if (!is_inside) continue;
    snapshot.read_element(index, point, copied.data());
    if (std::memcmp(copied.data(), sampled + run * sample.run, size) != 0) return false;
  }
  return true;
}

}  // namespace

ChangeWatch::ChangeWatch(std::span<const TensorSlice* const> slices) {
  for (const TensorSlice* slice : slices) {
    if (!arrays_.empty() && arrays_.back() == slice->array) continue;
    arrays_.push_back(slice->array);
    keys_.push_back(slice->key);
    versions_.push_back(slice->array->version());
  }
}

void ChangeWatch::take_samples() {
  samples_.emplace(arrays_, runs_in_each_of(arrays_.size())).hold_back_caller();
}

void ChangeWatch::check_versions() const {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (arrays_[i]->version() != versions_[i]) report_change(keys_[i]);
  }
}

void ChangeWatch::copy_steady(std::vector<TensorSlice> slices, Snapshot& snapshot) {
  std::unordered_map<const Array*, std::pair<Sample, const std::byte*>> on_host;
  if (samples_) {
    samples_->for_each_on_host([&](const Sample& sample, const std::byte* sampled) {
      on_host.try_emplace(sample.array, sample, sampled);
    });
  }
  // A change that begins or ends during a copy may reach only elements between the samples there.
  snapshot.copy_steady(std::move(slices), [&](const TensorSlice& slice) {
    const auto found = on_host.find(slice.array);
    if (found != on_host.end() && !std::apply(agrees_with_memory, found->second))
      report_change(slice.key);
  });
  check_versions();
  if (samples_) check_samples(snapshot);
}

// A change that has been undone since shows only in the copies.
void ChangeWatch::check_samples(const Snapshot& snapshot) {
  Samples now(arrays_, runs_in_each_of(arrays_.size()));
  if (const auto changed = samples_->first_difference(now)) report_change(keys_[*changed]);

  std::unordered_multimap<const Array*, size_t> copies(snapshot.slices().size());
  for (size_t i = 0; i < snapshot.slices().size(); ++i)
    copies.emplace(snapshot.slices()[i].array, i);
  samples_->for_each([&](const Sample& sample, const std::byte* sampled) {
    for (auto [copy, end] = copies.equal_range(sample.array); copy != end; ++copy) {
      const TensorSlice& slice = snapshot.slices()[copy->second];
      if (slice.spec->traits.steady && !agrees_with_copy(sample, sampled, snapshot, copy->second))
        report_change(slice.key);
    }
  });
}

}  // namespace torchcairn
