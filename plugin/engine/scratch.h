#pragma once

#include "engine/array.h"
#include "torchcairn/options.h"

namespace torchcairn {

// How one operation shares out its threads and its memory budget.
struct Workload {
  size_t threads;
  size_t window;  // The bytes that one thread moves at a time.
  size_t pinned;  // Each of a thread's two buffers for devices. A power of two.

  // Throws InvalidArgumentError for a budget that is too small to work with.
  static Workload plan(const IoOptions& options, const FileSystemTraits& traits);
  // Leaves room for the file system's write buffers, if need be down to a single thread.
  static Workload plan_writing(const IoOptions& options, const FileSystemTraits& traits);
  // As many threads as that, with windows that also suit reading a remote source.
  static Workload plan_converting(const IoOptions& options, const FileSystemTraits& traits);
};

// A staging buffer that is allocated when it is first needed, and then reused.
class Scratch {
 public:
  // Earlier contents are lost if it has to grow.
  std::byte* reserve(size_t size);

 private:
  HostMemory memory_;
  size_t size_ = 0;
};

// Rounds up so that a staged block of any dtype is aligned.
constexpr size_t aligned_size(size_t size) { return (size + 63) / 64 * 64; }

}  // namespace torchcairn
