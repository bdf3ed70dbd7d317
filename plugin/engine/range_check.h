#pragma once

#include "engine/tensor_slice.h"

namespace torchcairn {

// For each slice, whether it has a finite number beyond the largest of its `stored_dtype`. It waits
// for devices.
std::vector<bool> exceed_stored_dtypes(std::span<const TensorSlice> slices,
                                       const IoOptions& options);

}  // namespace torchcairn
