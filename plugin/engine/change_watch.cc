#include "engine/change_watch.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "base/text.h"
#include "graph/keys.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A step may change only one in a hundred bfloat16 weights, so a state of few arrays gets many runs
// in each. Every run costs the caller a miss of the cache.
constexpr size_t kRunBytes = 32;
constexpr size_t kRunsInAll = 8192;
constexpr size_t kFewestRuns = 3;
constexpr size_t kMostRuns = 256;

Sample sample_of(const Array& array, size_t most_runs) {
  const size_t bytes = volume(array.shape()) * element_size(array.dtype());
  const size_t run = std::min(std::bit_floor(bytes), kRunBytes);
  const size_t count = std::min(bytes / run, most_runs);
  return {&array, run, count, (bytes / run - 1) / std::max<size_t>(count - 1, 1) * run};
}

[[noreturn]] void report_change(std::string_view key) {
  throw ConflictError(
      formatted("{} changed while it was being copied, so nothing was saved. With overlap, call "
                "wait_for_snapshot() before changing parameters outside an optimizer step",
                key_text(key)));
}

}  // namespace

ChangeWatch::ChangeWatch(std::span<const TensorSlice* const> slices) {
  watched_.reserve(slices.size());
  for (const TensorSlice* slice : slices) {
    if (watched_.empty() || watched_.back().array != slice->array)
      watched_.push_back({slice->array, slice->key, slice->array->version()});
  }
}

void ChangeWatch::take_samples() {
  const size_t most_runs = std::clamp(kRunsInAll / (watched_.size() + 1), kFewestRuns, kMostRuns);
  std::map<std::pair<Device*, size_t>, SampleBatch> alike;
  for (const Watched& watched : watched_) {
    watched.array->for_each_part([&](const Array& part) {
      if (part.address() == nullptr) return;
      const Sample sample = sample_of(part, most_runs);
      SampleBatch& batch = alike[{part.device(), sample.run}];
      batch.samples.push_back(sample);
      batch.keys.push_back(watched.key);
      batch.bytes += sample.bytes();
    });
  }
  for (auto& [kind, found] : alike) {
    SampleBatch& batch = batches_.emplace_back(std::move(found));
    Device* device = kind.first;
    batch.before_and_after = device != nullptr
                                 ? device->allocate_pinned(std::bit_ceil(2 * batch.bytes))
                                 : allocate_pages(2 * batch.bytes);
    read(batch, batch.before_and_after.get());
  }
  pending_.hold_back_caller();
}

void ChangeWatch::check() {
  for (const SampleBatch& batch : batches_) read(batch, batch.before_and_after.get() + batch.bytes);
  pending_.wait();
  for (const Watched& watched : watched_) {
    if (watched.array->version() != watched.version) report_change(watched.key);
  }
  for (const SampleBatch& batch : batches_) {
    const std::byte* before = batch.before_and_after.get();
    for (size_t i = 0; i < batch.samples.size(); before += batch.samples[i++].bytes()) {
      if (std::memcmp(before, before + batch.bytes, batch.samples[i].bytes()) != 0)
        report_change(batch.keys[i]);
    }
  }
}

void ChangeWatch::read(const SampleBatch& batch, std::byte* out) {
  if (Device* device = batch.samples[0].array->device()) {
    pending_.add(device);
    device->gather(batch.samples, out);
    return;
  }
  for (const Sample& sample : batch.samples) {
    const auto* first = static_cast<const std::byte*>(sample.array->address());
    for (size_t i = 0; i < sample.count; ++i, out += sample.run)
      std::memcpy(out, first + i * sample.step, sample.run);
  }
}

}  // namespace torchcairn
