#include "base/dtype.h"

#include <array>

namespace torchcairn {
namespace {

enum class Family : uint8_t { kInteger, kFloating, kComplex, kOpaque };

struct Traits {
  std::string_view name;
  size_t size;
  Family family;
};

// In the order of DType.
constexpr auto kTraits = std::to_array<Traits>({
    {"bool", 1, Family::kInteger},
    {"uint8", 1, Family::kInteger},
    {"int8", 1, Family::kInteger},
    {"uint16", 2, Family::kInteger},
    {"int16", 2, Family::kInteger},
    {"uint32", 4, Family::kInteger},
    {"int32", 4, Family::kInteger},
    {"uint64", 8, Family::kInteger},
    {"int64", 8, Family::kInteger},
    {"float16", 2, Family::kFloating},
    {"bfloat16", 2, Family::kFloating},
    {"float32", 4, Family::kFloating},
    {"float64", 8, Family::kFloating},
    {"complex32", 4, Family::kComplex},
    {"complex64", 8, Family::kComplex},
    {"complex128", 16, Family::kComplex},
    {"float8_e4m3fn", 1, Family::kFloating},
    {"float8_e4m3fnuz", 1, Family::kFloating},
    {"float8_e5m2", 1, Family::kFloating},
    {"float8_e5m2fnuz", 1, Family::kFloating},
    {"float8_e8m0fnu", 1, Family::kFloating},
    {"float4_e2m1fn_x2", 1, Family::kOpaque},
    {"bits8", 1, Family::kOpaque},
    {"bits16", 2, Family::kOpaque},
    {"bits1x8", 1, Family::kOpaque},
    {"bits2x4", 1, Family::kOpaque},
    {"bits4x2", 1, Family::kOpaque},
});

const Traits& traits_of(DType dtype) { return kTraits.at(static_cast<size_t>(dtype) - 1); }

}  // namespace

size_t element_size(DType dtype) { return traits_of(dtype).size; }
std::string_view dtype_name(DType dtype) { return traits_of(dtype).name; }
bool is_floating(DType dtype) { return traits_of(dtype).family == Family::kFloating; }
bool is_complex(DType dtype) { return traits_of(dtype).family == Family::kComplex; }
bool is_opaque(DType dtype) { return traits_of(dtype).family == Family::kOpaque; }

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits.at(i).name == name) return static_cast<DType>(i + 1);
  }
  return std::nullopt;
}

std::optional<DType> dtype_numbered(int64_t number) {
  if (number < 1 || number > std::ssize(kTraits)) return std::nullopt;
  return static_cast<DType>(number);
}

}  // namespace torchcairn
