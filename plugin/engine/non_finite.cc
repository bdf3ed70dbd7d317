#include "engine/non_finite.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/dtype.h"
#include "format/hash_kernel.h"

namespace torchcairn {
namespace {

// Each is repeated for every number in a word. A number is not finite if it has all the bits of
// `exponents`. Adding the lowest of those then carries into the place of the sign.
struct FloatBits {
  uint64_t exponents = 0;
  uint64_t lowest = 0;
  uint64_t signs = 0;
};

constexpr FloatBits float_bits(unsigned width, unsigned exponent_width) {
  FloatBits bits;
  for (unsigned end = width; end <= 64; end += width) {
    bits.signs |= uint64_t{1} << (end - 1);
    bits.lowest |= uint64_t{1} << (end - 1 - exponent_width);
  }
  bits.exponents = bits.signs - bits.lowest;
  return bits;
}

std::optional<FloatBits> float_bits_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
    case DType::kComplex128:
      return float_bits(64, 11);
    case DType::kFloat32:
    case DType::kComplex64:
      return float_bits(32, 8);
    case DType::kBFloat16:
      return float_bits(16, 8);
    case DType::kFloat16:
    case DType::kComplex32:
      return float_bits(16, 5);
    case DType::kFloat8E5M2:
      return float_bits(8, 5);
    case DType::kFloat8E4M3FN:
      return float_bits(8, 7);
    default:
      return std::nullopt;
  }
}

void count_by_word(Bytes elements, const FloatBits& bits, NonFinite& found) {
  const uint64_t past_infinity = ~bits.signs - bits.exponents;
  for (size_t offset = 0; offset < elements.size(); offset += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, &elements[offset], std::min(sizeof(word), elements.size() - offset));
    const uint64_t carries = ((word & bits.exponents) + bits.lowest) & bits.signs;
    if (carries == 0) continue;
    found.count += std::popcount(carries);
    found.has_nan |= (((word & ~bits.signs) + past_infinity) & bits.signs) != 0;
  }
}

}  // namespace

bool is_named_like_weights(std::string_view key) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"weight", "bias", "running_mean", "running_var"});
  return std::ranges::count(kNames, key.substr(key.rfind('.') + 1)) > 0;
}

void count_non_finite(Bytes elements, DType dtype, NonFinite& found) {
  const std::optional<FloatBits> bits = float_bits_of(dtype);
  if (!bits) return;
  const size_t bulk = elements.size() / kSearchBlockBytes * kSearchBlockBytes;
  const uint64_t sums =
      hash_kernel().or_of_sums(elements.data(), bulk, bits->exponents, bits->lowest);
  count_by_word(elements.subspan((sums & bits->signs) == 0 ? bulk : 0), *bits, found);
}

}  // namespace torchcairn
