// Small helpers for building messages.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace torchcairn {

// The shortest text that reads back as the same double.
std::string number_text(double number);

inline void append_text(std::string& out, std::string_view text) { out += text; }
inline void append_text(std::string& out, double number) { out += number_text(number); }
void append_text(std::string& out, std::integral auto number) { out += std::to_string(number); }

// Joins strings and numbers.
std::string cat(const auto&... parts) {
  std::string out;
  (append_text(out, parts), ...);
  return out;
}

std::string join(const auto& parts, std::string_view separator) {
  std::string out;
  std::string_view before;
  for (const auto& part : parts) {
    out += before;
    append_text(out, part);
    before = separator;
  }
  return out;
}

// "a, b, c and 4 more".
std::string join_first(std::span<const std::string> parts, size_t limit);

std::vector<std::string_view> split(std::string_view text, char separator);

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
