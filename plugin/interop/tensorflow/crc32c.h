// The checksum in TensorFlow's files.
#pragma once

#include <crc32c/crc32c.h>

#include <bit>

#include "torchcairn/file_system.h"

namespace torchcairn {

// `crc` is that of the bytes before these, or zero at the start.
inline uint32_t extend_crc32c(uint32_t crc, Bytes bytes) {
  return crc32c::Extend(crc, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
}

// The form in which TensorFlow stores a CRC.
inline uint32_t masked(uint32_t crc) { return std::rotr(crc, 15) + 0xA282EAD8U; }

}  // namespace torchcairn
