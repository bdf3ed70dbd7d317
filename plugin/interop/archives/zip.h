// The zip container. Each function throws CorruptionError for damage, without the file's name.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "torchcairn/file_system.h"

namespace torchcairn::zip {

constexpr std::string_view kMagic = "PK\3\4";

struct Record {
  std::string name;
  bool is_compressed = false;
  uint32_t crc = 0;  // Zero if the writer computed none.
  uint64_t size = 0;
  uint64_t stored_size = 0;
  uint64_t offset = 0;  // Of its header, in the file.
  bool has_header = true;
  uint32_t file = 0;  // For the caller to set.

  // Stands for bytes that lie in no archive.
  static Record bare(std::string name, uint32_t file, uint64_t offset, uint64_t size) {
    return {std::move(name), false, 0, size, size, offset, false, file};
  }
};

// Of the archive that lies in these bytes of the file.
std::vector<Record> read_directory(const ReadableFile& file, uint64_t offset, uint64_t size);

// Passes the record's contents to `take`, if that is set, and then checks them. It holds about
// `window` bytes at a time. Returns where the stored bytes start in the file.
uint64_t stream_record(const ReadableFile& file, const Record& record, size_t window,
                       const std::function<void(Bytes)>& take = {});

// The first bytes of its contents, unchecked. Fewer than `size` if it has no more.
std::string start_of(const ReadableFile& file, const Record& record, size_t size);

// Fills all of `out`.
void read_exactly(const ReadableFile& file, uint64_t offset, MutableBytes out);

}  // namespace torchcairn::zip
