// Small helpers for building messages.
#pragma once

#include <fmt/base.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace torchcairn {

std::string vformatted(fmt::string_view pattern, fmt::format_args arguments);

// fmt::format(), without its header, which would add a second to every file's compilation.
template <typename... Arguments>
std::string formatted(fmt::format_string<const Arguments&...> pattern,
                      const Arguments&... arguments) {
  return vformatted(pattern.get(), fmt::make_format_args(arguments...));
}

std::string join(const auto& parts, std::string_view separator) {
  std::string out;
  std::string_view before;
  for (const auto& part : parts) out += formatted("{}{}", std::exchange(before, separator), part);
  return out;
}

// "a, b, c and 4 more", or "none".
std::string join_first(std::span<const std::string> parts, size_t limit);

std::vector<std::string_view> split(std::string_view text, char separator);
std::string_view first_line(std::string_view text);

// The whole of `text` as a number, or nothing.
std::optional<int64_t> parse_int(std::string_view text);
std::optional<double> parse_double(std::string_view text);

enum class Newlines : uint8_t { kEscape, kKeep };

// Valid UTF-8 without control characters: all other bytes become \xNN.
std::string printable(std::string_view text, Newlines newlines = Newlines::kEscape);

// 'text', printable.
std::string quote(std::string_view text);

// "1.49 GB".
std::string size_text(uint64_t bytes);

// "0.25 s".
std::string seconds_text(double seconds);

// `digits` random hexadecimal digits, drawn from the system and from no generator of the user's.
std::string random_hex(size_t digits);

}  // namespace torchcairn
