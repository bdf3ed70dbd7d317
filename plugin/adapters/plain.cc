#include "torchcairn/plain.h"

#include <charconv>
#include <cmath>

#include "base/limits.h"
#include "base/text.h"

namespace torchcairn::detail {
namespace {

// An integer past 64 signed bits is stored as hexadecimal text of this type.
constexpr std::string_view kBigIntType = "int";
constexpr std::string_view kHexPrefix = "0x";

[[noreturn]] void out_of_range(const Value& value) {
  throw MismatchError(formatted("the live integer type cannot hold {}", value.to_string()));
}

}  // namespace

void PlainSize::check() const {
  if (fields <= kMaxFields && bytes <= kMaxSectionBytes) return;
  throw UnsupportedError(formatted(
      "plain values may take {} fields and {} in all. Keep bulk data in tensors or assets",
      kMaxFields, size_text(kMaxSectionBytes)));
}

Value integer_named(const std::string& digits) {
  if (const std::optional<int64_t> number = parse_int(digits)) return *number;
  uint64_t large = 0;
  const char* end = digits.data() + digits.size();
  if (const auto parsed = std::from_chars(digits.data(), end, large);
      parsed.ec != std::errc() || parsed.ptr != end)
    throw MismatchError(formatted("expected integers as keys, but found {}", quote(digits)));
  return large;
}

uint64_t to_unsigned(const Value& value, uint64_t max) {
  uint64_t number = 0;
  if (value.type() == kBigIntType) {
    const std::string& text = value.as_string();
    const char* end = text.data() + text.size();
    if (!text.starts_with(kHexPrefix)) out_of_range(value);
    const auto parsed = std::from_chars(text.data() + kHexPrefix.size(), end, number, 16);
    if (parsed.ec != std::errc() || parsed.ptr != end) out_of_range(value);
  } else {
    number = to_signed(value, 0, std::numeric_limits<int64_t>::max());
  }
  if (number > max) out_of_range(value);
  return number;
}

int64_t to_signed(const Value& value, int64_t min, int64_t max) {
  if (value.type() == kBigIntType || value.as_int() < min || value.as_int() > max)
    out_of_range(value);
  return value.as_int();
}

double to_real(const Value& value, double max) {
  const double number = value.as_double();
  if (std::isfinite(number) && std::abs(number) > max)
    throw MismatchError(formatted("the live type cannot hold {}", value.to_string()));
  return number;
}

}  // namespace torchcairn::detail
