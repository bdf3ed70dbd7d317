#pragma once

#include "engine/tensor_slice.h"

namespace torchcairn {

// Whether any of the dense elements of `dtype` is finite, and would round to more than the largest
// number of `narrow`.
bool would_overflow(Bytes elements, DType dtype, DType narrow);
// Throws UnsupportedError, naming the key, if so.
void check_none_overflows(std::string_view key, Bytes elements, DType dtype, DType narrow);

// For each slice, whether it would overflow its `stored_dtype`. It waits
// for devices.
std::vector<bool> exceed_stored_dtypes(std::span<const TensorSlice> slices,
                                       const IoOptions& options);

}  // namespace torchcairn
