// XXH3-128. A hash is 16 bytes in a string, and a table of hashes is those back to back.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "format/hash_kernel.h"
#include "torchcairn/file_system.h"

namespace torchcairn {

constexpr size_t kHashSize = 16;

std::string hash_of(std::string_view data);

constexpr uint64_t chunk_count(uint64_t bytes, uint64_t chunk_size) {
  return (bytes + chunk_size - 1) / chunk_size;
}

// Hashes a stream of bytes in chunks, however the stream is cut up in memory.
class ChunkHasher {
 public:
  // The stream has `size` bytes. Each chunk's hash is appended to `table` as soon as it is known.
  ChunkHasher(uint64_t size, uint64_t chunk_size, std::string& table)
      : left_(size), chunk_size_(chunk_size), table_(table) {}

  void update(Bytes data);

 private:
  alignas(kHashStateAlignment) std::array<std::byte, kHashStateBytes> state_{};
  uint64_t left_;
  uint64_t chunk_size_;
  uint64_t left_in_chunk_ = 0;
  std::string& table_;
};

}  // namespace torchcairn
