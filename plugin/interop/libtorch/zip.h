// The zip container. Each function throws CorruptionError for damage, without the file's name.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "torchcairn/file_system.h"

namespace torchcairn::zip {

struct Record {
  std::string name;
  bool is_compressed = false;
  uint32_t crc = 0;
  uint64_t size = 0;
  uint64_t stored_size = 0;
  uint64_t header_offset = 0;
};

std::vector<Record> read_directory(const ReadableFile& file);

// Passes the record's contents to `take`, if that is set, and then checks them. It holds about
// `window` bytes at a time. Returns where the stored bytes start in the file.
uint64_t stream_record(const ReadableFile& file, const Record& record, size_t window,
                       const std::function<void(Bytes)>& take = {});

// Fills all of `out`.
void read_exactly(const ReadableFile& file, uint64_t offset, MutableBytes out);

}  // namespace torchcairn::zip
