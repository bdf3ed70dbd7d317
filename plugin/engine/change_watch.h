#pragma once

#include "engine/samples.h"
#include "engine/snapshot.h"

namespace torchcairn {

// Notices that arrays have changed since it was made. The checks throw ConflictError with the key.
class ChangeWatch {
 public:
  // Of the slices' arrays, which must outlive the last check.
  explicit ChangeWatch(std::span<const TensorSlice* const> slices);

  // For borrowed arrays. It waits for no device, and holds back the caller's further work instead.
  void take_samples();
  // Call it when the copies have been queued.
  void check_versions() const;
  // Has the snapshot copy the slices of the watched arrays, with every check.
  void copy_steady(std::vector<TensorSlice> slices, Snapshot& snapshot);

 private:
  void check_samples(const Snapshot& snapshot);

  std::vector<const Array*> arrays_;
  std::vector<std::string_view> keys_;
  std::vector<int64_t> versions_;
  std::optional<Samples> samples_;
};

}  // namespace torchcairn
