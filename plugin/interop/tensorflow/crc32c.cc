#include "interop/tensorflow/crc32c.h"

#include <array>
#include <bit>

#ifdef TORCHCAIRN_HAS_CRC32C
#include <crc32c/crc32c.h>
#endif

namespace torchcairn {

uint32_t extend_crc32c_by_table(uint32_t crc, Bytes bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; uint32_t& entry : table) {
      entry = byte++;
      for (int bit = 0; bit < 8; ++bit) entry = (entry >> 1U) ^ (entry & 1U) * 0x82F63B78U;
    }
    return table;
  }();
  crc = ~crc;
  for (const std::byte byte : bytes)
    crc = (crc >> 8U) ^ kTable[(crc ^ std::to_integer<uint32_t>(byte)) & 0xFFU];
  return ~crc;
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
