#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "torchcairn/export.h"

namespace torchcairn {

// Element types. The numbers are stored in checkpoints, so they never change.
enum class DType : uint8_t {
  kBool = 1,
  kUInt8 = 2,
  kInt8 = 3,
  kUInt16 = 4,
  kInt16 = 5,
  kUInt32 = 6,
  kInt32 = 7,
  kUInt64 = 8,
  kInt64 = 9,
  kFloat16 = 10,
  kBFloat16 = 11,
  kFloat32 = 12,
  kFloat64 = 13,
  kComplex32 = 14,
  kComplex64 = 15,
  kComplex128 = 16,
  kFloat8E4M3FN = 17,
  kFloat8E4M3FNUZ = 18,
  kFloat8E5M2 = 19,
  kFloat8E5M2FNUZ = 20,
  kFloat8E8M0FNU = 21,
  kFloat4E2M1FNx2 = 22,
  kBits8 = 23,
  kBits16 = 24,
  kBits1x8 = 25,
  kBits2x4 = 26,
  kBits4x2 = 27,
};

TORCHCAIRN_API size_t element_size(DType dtype);

// PyTorch's name without "torch.", such as "bfloat16".
TORCHCAIRN_API std::string_view dtype_name(DType dtype);
TORCHCAIRN_API std::optional<DType> dtype_named(std::string_view name);

}  // namespace torchcairn
