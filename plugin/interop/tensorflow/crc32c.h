// The checksum in TensorFlow's files.
#pragma once

#include "torchcairn/file_system.h"

namespace torchcairn {

// `crc` is that of the bytes before these, or zero at the start.
uint32_t extend_crc32c(uint32_t crc, Bytes bytes);
// What extend_crc32c() is in a build without the crc32c library.
uint32_t extend_crc32c_by_table(uint32_t crc, Bytes bytes);

// The form in which TensorFlow stores a CRC.
uint32_t masked(uint32_t crc);

}  // namespace torchcairn
