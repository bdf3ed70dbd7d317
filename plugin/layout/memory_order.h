// How the axes of a tensor lie in memory. Kernels can round differently for another order.
#pragma once

#include <span>
#include <string>

#include "torchcairn/layout.h"

namespace torchcairn {

// The axes from the outermost to the innermost, a byte each. Empty if there is nothing to say.
using MemoryOrder = std::string;

MemoryOrder memory_order(std::span<const int64_t> shape, std::span<const int64_t> strides);
bool is_valid_order(const MemoryOrder& order, size_t rank);
bool is_row_major(const MemoryOrder& order);
// Without gaps. `order` is valid and not empty.
Shape strides_in_order(const Shape& shape, const MemoryOrder& order);

}  // namespace torchcairn
