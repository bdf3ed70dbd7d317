// Elements of any dtype as plain numbers, without LibTorch.
#pragma once

#include <span>

#include "torchcairn/dtype.h"

namespace torchcairn {

// Reads as many numbers as `out` has room for. A complex element is two, and an opaque one is
// refused. Real is double, or long double to keep 64-bit integers exact.
template <typename Real>
void widen(DType dtype, const std::byte* data, std::span<Real> out);

// Rounds to a floating-point type. Two numbers make a complex element.
void narrow(std::span<const double> numbers, DType dtype, std::byte* out);

}  // namespace torchcairn
