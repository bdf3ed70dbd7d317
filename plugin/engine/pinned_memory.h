// Host memory that a device can copy from and to while the host goes on.
#pragma once

#include <array>
#include <mutex>

#include "engine/array.h"
#include "engine/device.h"

namespace torchcairn {

// Two pinned buffers that take turns: a device copies from or to one while the host uses the other.
// Each turn costs one wait, however many arrays it holds. For one thread at a time.
class PinnedRing {
 public:
  // `capacity` is that of each buffer, and a power of two. Nothing is pinned before it is needed.
  explicit PinnedRing(size_t capacity) : capacity_(capacity) {}

  size_t capacity() const { return capacity_; }
  bool has_room_for(size_t size) const { return used_ + size <= capacity_; }

  // Room in the current buffer. Only an empty one may be asked for more than it has room for.
  std::byte* take(size_t size, Device& device);
  // For the copies that use the current buffer.
  PendingCopies& pending() { return buffers_.at(current_).pending; }
  // Makes the other buffer the current one, once its copies have ended. Its contents stay until
  // they are overwritten.
  void turn();
  // take(), after a turn() if need be.
  std::byte* take_next(size_t size, Device& device);
  void wait();

 private:
  struct Buffer {
    HostMemory memory;
    size_t size = 0;
    PendingCopies pending;
  };

  size_t capacity_;
  std::array<Buffer, 2> buffers_;
  size_t current_ = 0;
  size_t used_ = 0;
};

// Pinned memory of any size, in blocks that only grow in number. Their sizes are powers of two,
// since PyTorch's allocator, where it has to serve, pins the next one.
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
