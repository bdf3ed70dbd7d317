#include "engine/pinned_ring.h"

#include <bit>

#include "engine/scratch.h"

namespace torchcairn {

std::byte* PinnedRing::take(size_t size, Device& device) {
  Buffer& buffer = buffers_.at(current_);
  if (used_ + size > buffer.size) {
    const size_t larger = std::bit_ceil(std::max(size, capacity_));
    buffer.memory = device.allocate_pinned(larger);
    buffer.size = larger;
  }
  std::byte* room = buffer.memory.get() + used_;
  used_ += aligned_size(size);
  return room;
}

void PinnedRing::turn() {
  pending().seal();
  current_ = 1 - current_;
  used_ = 0;
  pending().wait();
}

std::byte* PinnedRing::take_next(size_t size, Device& device) {
  if (used_ > 0 && !has_room_for(size)) turn();
  return take(size, device);
}

void PinnedRing::wait() {
  for (Buffer& buffer : buffers_) buffer.pending.wait();
}

}  // namespace torchcairn
