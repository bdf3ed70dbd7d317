#include "analysis/numbers.h"

// Header-only, so the core need not link LibTorch.
#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e4m3fnuz.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Float8_e5m2fnuz.h>
#include <c10/util/Float8_e8m0fnu.h>
#include <c10/util/Half.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "base/dtype.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// c10's narrow types convert through float.
template <typename Number>
using Plain = std::conditional_t<std::is_arithmetic_v<Number>, Number, float>;

// Rounds to the neighbouring float whose last bit is odd. Narrowing that further gives the same
// result as narrowing the double directly, which rounding to nearest twice would not.
float to_odd_float(double number) {
  const auto nearest = static_cast<float>(number);
  if (nearest == number || !std::isfinite(nearest) || std::bit_cast<uint32_t>(nearest) % 2 == 1)
    return nearest;
  return std::nextafter(nearest, number > nearest ? HUGE_VALF : -HUGE_VALF);
}

void with_number_type(DType dtype, const auto& visit) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
      return visit(std::type_identity<uint8_t>());
    case DType::kInt8:
      return visit(std::type_identity<int8_t>());
    case DType::kUInt16:
      return visit(std::type_identity<uint16_t>());
    case DType::kInt16:
      return visit(std::type_identity<int16_t>());
    case DType::kUInt32:
      return visit(std::type_identity<uint32_t>());
    case DType::kInt32:
      return visit(std::type_identity<int32_t>());
    case DType::kUInt64:
      return visit(std::type_identity<uint64_t>());
    case DType::kInt64:
      return visit(std::type_identity<int64_t>());
    case DType::kFloat16:
    case DType::kComplex32:
      return visit(std::type_identity<c10::Half>());
    case DType::kBFloat16:
      return visit(std::type_identity<c10::BFloat16>());
    case DType::kFloat32:
    case DType::kComplex64:
      return visit(std::type_identity<float>());
    case DType::kFloat64:
    case DType::kComplex128:
      return visit(std::type_identity<double>());
    case DType::kFloat8E4M3FN:
      return visit(std::type_identity<c10::Float8_e4m3fn>());
    case DType::kFloat8E4M3FNUZ:
      return visit(std::type_identity<c10::Float8_e4m3fnuz>());
    case DType::kFloat8E5M2:
      return visit(std::type_identity<c10::Float8_e5m2>());
    case DType::kFloat8E5M2FNUZ:
      return visit(std::type_identity<c10::Float8_e5m2fnuz>());
    case DType::kFloat8E8M0FNU:
      return visit(std::type_identity<c10::Float8_e8m0fnu>());
    default:
      throw UnsupportedError(formatted("{} holds no numbers", dtype_name(dtype)));
  }
}

}  // namespace

template <typename Real>
void widen(DType dtype, const std::byte* data, std::span<Real> out) {
  with_number_type(dtype, [&]<typename Number>(std::type_identity<Number>) {
    for (size_t i = 0; i < out.size(); ++i) {
      Number number{};
      std::memcpy(&number, data + i * sizeof number, sizeof number);
      out[i] = static_cast<Real>(static_cast<Plain<Number>>(number));
    }
  });
}

template void widen(DType, const std::byte*, std::span<double>);
template void widen(DType, const std::byte*, std::span<long double>);

void narrow(std::span<const double> numbers, DType dtype, std::byte* out) {
  if (!is_floating(dtype) && !is_complex(dtype))
    throw UnsupportedError(formatted("cannot round to {}", dtype_name(dtype)));
  with_number_type(dtype, [&]<typename Number>(std::type_identity<Number>) {
    for (size_t i = 0; i < numbers.size(); ++i) {
      const double wide = std::is_arithmetic_v<Number> ? numbers[i] : to_odd_float(numbers[i]);
      const Number number(static_cast<Plain<Number>>(wide));
      std::memcpy(out + i * sizeof number, &number, sizeof number);
    }
  });
}

}  // namespace torchcairn
