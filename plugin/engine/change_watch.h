#pragma once

#include "engine/tensor_slice.h"

namespace torchcairn {

// Notices that arrays have changed since it was made. Many kernels move no version counter, so it
// can also keep a few runs of each array's bytes, which tell of any update to most of its elements.
class ChangeWatch {
 public:
  // Of the slices' arrays, which must outlive the last check().
  explicit ChangeWatch(std::span<const TensorSlice* const> slices);

  // For borrowed arrays. It waits for no device, and holds back the caller's further work instead.
  void take_samples();
  // Throws ConflictError, naming the key. Call it when the copies have been made or, without
  // samples, queued.
  void check();

 private:
  struct Watched {
    const Array* array;
    std::string_view key;
    int64_t version;
  };

  // Those that one call of Device::gather() can take.
  struct SampleBatch {
    std::vector<Sample> samples;
    std::vector<std::string_view> keys;
    size_t bytes = 0;
    HostMemory before_and_after;
  };

  void read(const SampleBatch& batch, std::byte* out);

  std::vector<Watched> watched_;
  std::vector<SampleBatch> batches_;
  PendingCopies pending_;
};

}  // namespace torchcairn
