// Pinned memory of any size, in blocks that only grow in number. Their sizes are powers of two,
// since PyTorch's allocator, where it has to serve, pins the next one.
#pragma once

#include <mutex>

#include "engine/device.h"

namespace torchcairn {

// Thread-safe.
class PinnedBlocks {
 public:
  // Pins until there are `total` bytes.
  void grow_to(size_t total, Device& device);
  // The nth block. If it is the first that is not there yet, it is made for a user of `total`
  // bytes.
  MutableBytes block(size_t number, size_t total, Device& device);

 private:
  void add_block(size_t total, Device& device);

  std::mutex mutex_;
  std::vector<std::pair<HostMemory, size_t>> blocks_;
  size_t size_ = 0;
};

}  // namespace torchcairn
