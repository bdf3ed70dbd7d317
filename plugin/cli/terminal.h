// Text for people. All of it goes through printable(), so no name can drive the terminal.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace torchcairn::cli {

// To standard output. Newlines are kept, so names must be printable() already. Throws StorageError.
void print(std::string_view text);

// One message to standard error.
void complain(std::string_view message);

// Whether standard error is a terminal on which a line can be drawn again.
bool has_status_line();
constexpr std::string_view kEraseLine = "\r\x1b[K";

// printable(), and cut to at most `limit` characters.
std::string shortened(std::string_view text, size_t limit);

// "1 tensor", "20,000 tensors".
std::string count_text(uint64_t count, std::string_view noun);
// "2025-03-01 14:05:09", in the local time zone.
std::string time_text(double seconds_since_1970);

class Table {
 public:
  // One letter for each column: 'l' aligns it to the left and 'r' to the right.
  explicit Table(std::string alignments) : alignments_(std::move(alignments)) {}

  // Makes the cells printable. Those at the end may be left out.
  void add(std::vector<std::string> cells);
  // Without the columns that are empty.
  std::string to_string() const;

 private:
  std::string alignments_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace torchcairn::cli
