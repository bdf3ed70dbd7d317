#pragma once

#include <deque>

#include "engine/tensor_slice.h"

namespace torchcairn {

// A copy of slices in host memory, so that their owners may change while they are written.
class Snapshot {
 public:
  // Points `slices` at room in `buffer`, which must outlive them. Copies nothing yet.
  Snapshot(std::vector<TensorSlice>& slices, Scratch& buffer, size_t threads);

  // Copies the slices that are steady, or those that are not. Throws ConflictError if one has
  // visibly changed since the constructor.
  void copy(bool steady);

 private:
  struct Original {
    TensorSlice slice;
    int64_t version = 0;
  };

  std::vector<Original> originals_;
  std::deque<HostArray> copies_;
  size_t threads_;
};

}  // namespace torchcairn
