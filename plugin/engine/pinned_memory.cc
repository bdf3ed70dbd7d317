#include "engine/pinned_memory.h"

#include <algorithm>
#include <bit>

#include "base/limits.h"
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

void PinnedBlocks::grow_to(size_t total, Device& device) {
  while (true) {
    const std::scoped_lock lock(mutex_);  // A save may take its blocks in between.
    if (size_ >= total) return;
    add_block(total, device);
  }
}

MutableBytes PinnedBlocks::block(size_t number, size_t total, Device& device) {
  const std::scoped_lock lock(mutex_);
  if (number == blocks_.size()) add_block(total, device);
  return {blocks_.at(number).first.get(), blocks_.at(number).second};
}

// The largest that is not too much. The last one overshoots by at most a 64th of the total. The
// driver is locked while it pins one, so none is huge.
void PinnedBlocks::add_block(size_t total, Device& device) {
  const size_t lacking = total - std::min(total, size_);
  const size_t size =
      std::clamp(std::bit_floor(std::max(lacking, total / 64)), 4 * kKiB, 128 * kMiB);
  blocks_.emplace_back(device.allocate_bulk_pinned(size), size);
  size_ += size;
}

}  // namespace torchcairn
