#include "cli/terminal.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <system_error>

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn::cli {
namespace {

// One longer cell sticks out, instead of pushing all other rows apart.
constexpr size_t kWidestColumn = 60;

// In a terminal's columns. {fmt} tells it only by how much it pads.
size_t width_of(std::string_view text) {
  const size_t room = 2 * text.size();
  return room + text.size() - formatted("{:{}}", text, room).size();
}

}  // namespace

void print(std::string_view text) {
  const std::string safe = printable(text, Newlines::kKeep);
  if (std::fwrite(safe.data(), 1, safe.size(), stdout) != safe.size() || std::fflush(stdout) != 0) {
    throw StorageError("cannot write the output: " + std::generic_category().message(errno));
  }
}

void complain(std::string_view message) {
  const std::string line = formatted("{}torchcairn: {}\n", has_status_line() ? kEraseLine : "",
                                     printable(message, Newlines::kKeep));
  std::fputs(line.c_str(), stderr);
}

bool has_status_line() {
  const char* terminal = std::getenv("TERM");  // NOLINT(*-mt-unsafe): nothing here sets variables.
  return isatty(STDERR_FILENO) == 1 && (terminal == nullptr || std::string(terminal) != "dumb");
}

std::string shortened(std::string_view text, size_t limit) {
  constexpr std::string_view kEllipsis = "...";
  std::string out = printable(text);
  if (width_of(out) <= limit) return out;
  return formatted("{:.{}}{}", out, limit - kEllipsis.size(), kEllipsis);
}

std::string count_text(uint64_t count, std::string_view noun) {
  std::string digits = std::to_string(count);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return noun.empty() ? digits : formatted("{} {}{}", digits, noun, count == 1 ? "" : "s");
}

std::string time_text(double seconds_since_1970) {
  constexpr double kYear9999 = 253'370'764'800;
  if (!(seconds_since_1970 > 0 && seconds_since_1970 < kYear9999)) return "";
  const auto seconds = static_cast<time_t>(seconds_since_1970);
  std::tm local{};
  localtime_r(&seconds, &local);
  std::array<char, 32> buffer{};
  return {buffer.data(), std::strftime(buffer.data(), buffer.size(), "%F %T", &local)};
}

void Table::add(std::vector<std::string> cells) {
  cells.resize(alignments_.size());
  for (std::string& cell : cells) cell = printable(cell);
  rows_.push_back(std::move(cells));
}

std::string Table::to_string() const {
  std::vector<size_t> widths(alignments_.size());
  for (const auto& row : rows_) {
    bool is_last = true;
    for (size_t i = row.size(); i-- > 0;) {
      const size_t width = width_of(row[i]);
      if (width == 0) continue;
      const bool may_stick_out = width > kWidestColumn || (is_last && alignments_[i] == 'l');
      widths[i] = std::max(widths[i], may_stick_out ? 1 : width);
      is_last = false;
    }
  }
  std::string out;
  for (const auto& row : rows_) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      if (widths[i] == 0) continue;
      const std::string padding(widths[i] - std::min(widths[i], width_of(row[i])), ' ');
      line += alignments_[i] == 'r' ? padding + row[i] : row[i] + padding;
      line += "  ";
    }
    out += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return out;
}

}  // namespace torchcairn::cli
