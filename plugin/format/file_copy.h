// Copies a data file byte for byte, and checks each byte on the way.
#pragma once

#include <functional>

#include "format/records.h"
#include "storage/location.h"

namespace torchcairn {

// Where a piece lies in its file.
struct Extent {
  uint64_t offset = 0;
  uint64_t size = 0;
};

// For each data file, where its hashed stretches lie: its pieces, or all of a delta file's data.
std::vector<std::vector<Extent>> extents_of(const Manifest& manifest);

// The hash of the hashes of the stretches after a file's header that belong to no piece.
std::string frame_hash_of(std::span<const std::string> stretches);

// All methods throw CorruptionError for damage.
struct FileCopy {
  const DataFile& file;
  std::vector<Extent> extents;  // Of all its pieces, in any order.
  size_t window = 0;
  std::function<void(uint64_t)> progress{};

  void check(const Location& stored) const;
  // Reads only what lies between the pieces.
  void check_frame(const ReadableFile& in, const Location& stored) const;
  // `in` is the open `stored`.
  void write(const ReadableFile& in, const Location& stored, const Location& target) const;
};

}  // namespace torchcairn
