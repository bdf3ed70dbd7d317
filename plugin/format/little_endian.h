#pragma once

#include <bit>
#include <cstring>
#include <string>
#include <string_view>

namespace torchcairn {

// Tensor bytes go to disk as they are in memory.
static_assert(std::endian::native == std::endian::little);

template <typename Number>
void append_fixed(std::string& out, Number number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof number);
}

// `bytes` must reach that far.
template <typename Number>
Number read_fixed(std::string_view bytes, size_t offset) {
  Number number;
  std::memcpy(&number, &bytes[offset], sizeof number);
  return number;
}

}  // namespace torchcairn
