#include "interop/crc.h"

#include <array>
#include <bit>
#include <cstring>

#ifdef TORCHCAIRN_HAS_CRC32C
#include <crc32c/crc32c.h>
#endif

namespace torchcairn {
namespace {

// Entry [n][b] is the CRC of the byte b with n zero bytes after it.
using Tables = std::array<std::array<uint32_t, 256>, 8>;

constexpr Tables make_tables(uint32_t polynomial) {
  Tables tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ (crc & 1U) * polynomial;
      table[byte] = crc;
    }
  }
  return tables;
}

template <uint32_t kPolynomial>
uint32_t extend(uint32_t crc, Bytes bytes) {
  static constexpr Tables kTables = make_tables(kPolynomial);
  crc = ~crc;
  for (uint64_t word = 0; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    word ^= crc;
    crc = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < sizeof word; ++i) crc ^= kTables[7 - i][word >> (8 * i) & 0xFFU];
  }
  for (const std::byte byte : bytes)
    crc = (crc >> 8U) ^ kTables[0][(crc ^ std::to_integer<uint32_t>(byte)) & 0xFFU];
  return ~crc;
}

}  // namespace

uint32_t extend_crc32(uint32_t crc, Bytes bytes) { return extend<0xEDB88320>(crc, bytes); }

uint32_t extend_crc32c_by_table(uint32_t crc, Bytes bytes) {
  return extend<0x82F63B78>(crc, bytes);
}

uint32_t extend_crc32c(uint32_t crc, Bytes bytes) {
#ifdef TORCHCAIRN_HAS_CRC32C
  return crc32c::Extend(crc, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
#else
  return extend_crc32c_by_table(crc, bytes);
#endif
}

uint32_t masked(uint32_t crc) { return std::rotr(crc, 15) + 0xA282EAD8U; }

}  // namespace torchcairn
