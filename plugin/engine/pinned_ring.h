// Two pinned buffers that take turns: a device copies from or to one while the host uses the other.
// Each turn costs one wait, however many arrays it holds. For one thread at a time.
#pragma once

#include <array>

#include "engine/array.h"

namespace torchcairn {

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

}  // namespace torchcairn
