// Reads from a local disk that leave the page cache alone, and keep the disk busy while the caller
// works on what has come.
#pragma once

#include "torchcairn/file_system.h"

namespace torchcairn {

// ReadableFile::past_cache() for `file`, which is open as `descriptor`. Whatever goes wrong is left
// to `file` to report.
std::unique_ptr<ReadableFile> read_directly(const ReadableFile& file, int descriptor,
                                            uint64_t offset, uint64_t size);

}  // namespace torchcairn
