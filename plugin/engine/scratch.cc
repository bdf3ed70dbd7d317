#include "engine/scratch.h"

#include <algorithm>
#include <bit>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr size_t kSmallestWindow = 256 * kKiB;

}  // namespace

Workload Workload::plan(const IoOptions& options, const FileSystemTraits& traits) {
  // More local threads than this only compete for memory bandwidth.
  constexpr size_t kMostCores = 8;
  if (options.memory_budget < kMiB) {
    throw InvalidArgumentError(formatted(
        "memory_budget is in bytes and must be at least {}, not {}", kMiB, options.memory_budget));
  }
  size_t threads = options.threads > 0 ? options.threads : traits.concurrency;
  if (threads == 0) threads = std::min(available_cores(), kMostCores);
  // The other half is for temporaries of conversions, and for the file system's own buffers.
  const size_t buffers = options.memory_budget / 2;
  threads = std::min(threads, buffers / kSmallestWindow);
  return {threads, std::max(std::min(buffers / threads, traits.read_size), kSmallestWindow),
          std::clamp(std::bit_floor(buffers / threads / 2), kSmallestWindow, 16 * kMiB)};
}

Workload Workload::plan_writing(const IoOptions& options, const FileSystemTraits& traits) {
  const Workload unbuffered = plan(options, traits);
  if (traits.write_buffer == 0) return unbuffered;
  const size_t affordable = options.memory_budget / (traits.write_buffer + 2 * kSmallestWindow);
  return {std::clamp<size_t>(affordable, 1, unbuffered.threads), kSmallestWindow, kSmallestWindow};
}

Workload Workload::plan_converting(const IoOptions& options, const FileSystemTraits& traits) {
  Workload workload = plan(options, traits);
  workload.threads = plan_writing(options, traits).threads;
  return workload;
}

std::byte* Scratch::reserve(size_t size) {
  if (!memory_ || size > size_) {
    memory_.reset();
    memory_ = allocate_pages(size);
    size_ = size;
  }
  return memory_.get();
}

}  // namespace torchcairn
