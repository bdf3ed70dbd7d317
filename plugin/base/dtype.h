#pragma once

#include "torchcairn/dtype.h"

namespace torchcairn {

std::optional<DType> dtype_numbered(int64_t number);

// A real floating-point type that other such types convert to and from.
bool is_floating(DType dtype);
bool is_complex(DType dtype);
// A type whose elements are only bits to PyTorch, which converts them to nothing else.
bool is_opaque(DType dtype);

}  // namespace torchcairn
