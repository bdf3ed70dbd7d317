// Pinned memory of any size. PyTorch pins the next power of two and never gives memory back, so
// one buffer of 17 GiB would cost 32. These are blocks of such sizes that only grow in number.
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
