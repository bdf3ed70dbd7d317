// The one file in which {fmt} is compiled.
#define FMT_HEADER_ONLY

#include "base/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <locale>
#include <random>

namespace torchcairn {
namespace {

template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const char* end = std::to_address(text.end());
  const auto [stop, error] = std::from_chars(std::to_address(text.begin()), end, number);
  return error == std::errc() && stop == end ? std::optional(number) : std::nullopt;
}

// The length of the well-formed, non-control UTF-8 character that `text` starts with, or 0.
size_t printable_length(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  using Decoder = std::codecvt<char32_t, char, std::mbstate_t>;
  std::mbstate_t state{};
  char32_t code = 0;  // It stays so if the bytes are no character.
  const char* end = nullptr;
  char32_t* written = nullptr;
  std::use_facet<Decoder>(std::locale::classic())
      .in(state, std::to_address(text.begin()), std::to_address(text.end()), end, &code, &code + 1,
          written);
  const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  const bool reorders_text = code == 0x61c || code == 0x200e || code == 0x200f ||
                             (code >= 0x2028 && code <= 0x202e) ||
                             (code >= 0x2066 && code <= 0x2069);
  return code < 0xa0 || is_surrogate || reorders_text ? 0 : end - text.data();
}

}  // namespace

std::string vformatted(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string join_first(std::span<const std::string> parts, size_t limit) {
  if (parts.empty()) return "none";
  if (parts.size() <= limit) return join(parts, ", ");
  return formatted("{} and {} more", join(parts.first(limit), ", "), parts.size() - limit);
}

std::string_view first_line(std::string_view text) { return text.substr(0, text.find('\n')); }

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t at = 0; (at = text.find(separator)) != std::string_view::npos;) {
    parts.push_back(text.substr(0, at));
    text.remove_prefix(at + 1);
  }
  parts.push_back(text);
  return parts;
}

std::optional<int64_t> parse_int(std::string_view text) { return parse_number<int64_t>(text); }
std::optional<double> parse_double(std::string_view text) { return parse_number<double>(text); }

std::string printable(std::string_view text, Newlines newlines) {
  std::string out;
  out.reserve(text.size());
  while (!text.empty()) {
    const bool kept_newline = text[0] == '\n' && newlines == Newlines::kKeep;
    const size_t length = kept_newline ? 1 : printable_length(text);
    if (length > 0) {
      out += text.substr(0, length);
    } else {
      out += formatted("\\x{:02x}", static_cast<uint8_t>(text[0]));
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return out;
}

std::string quote(std::string_view text) { return formatted("'{}'", printable(text)); }

std::string size_text(uint64_t bytes) {
  if (bytes < 1000) return formatted("{} B", bytes);
  constexpr auto kUnits = std::to_array<std::string_view>({"kB", "MB", "GB", "TB", "PB", "EB"});
  double size = static_cast<double>(bytes) / 1000;
  size_t unit = 0;
  while (size >= 999.5) {
    size /= 1000;
    ++unit;
  }
  return formatted("{:.3g} {}", size, kUnits.at(unit));
}

std::string seconds_text(double seconds) {
  return formatted("{:.{}f} s", seconds, seconds < 10 ? 2 : 0);
}

std::string random_hex(size_t digits) {
  std::random_device source;
  std::string out;
  while (out.size() < digits) out += formatted("{:08x}", source());
  out.resize(digits);
  return out;
}

}  // namespace torchcairn
