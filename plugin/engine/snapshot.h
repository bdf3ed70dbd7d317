#pragma once

#include "engine/pinned_blocks.h"
#include "engine/tensor_slice.h"

namespace torchcairn {

// Outlives a snapshot, so that the next one need not fault in or pin any memory.
struct SnapshotMemory {
  Scratch pages;
  std::shared_ptr<PinnedBlocks> pinned = std::make_shared<PinnedBlocks>();
};

// A copy of slices in host memory, so that their owners may change while they are written. Dropping
// it waits for the copies that are queued on devices.
class Snapshot {
 public:
  // Copies nothing yet. `slices` and `memory` must outlive it. `device_budget` bounds what a copy
  // needs on a device, to cast or to gather.
  Snapshot(std::vector<TensorSlice>& slices, SnapshotMemory& memory, size_t threads,
           size_t device_budget);

  // Call all three, in this order. The first two throw ConflictError if one of their slices has
  // visibly changed since the constructor.
  // This does not wait for devices. It holds back the caller's further work on them instead.
  void copy_unsteady();
  void copy_steady();
  // It no longer needs the live arrays.
  void point_at_copies();

 private:
  void start(bool steady);
  void copy_on_host(size_t index, const Box* slab) const;
  std::shared_ptr<Array> start_download(const TensorSlice& slice);
  std::shared_ptr<Array> download_part(const TensorSlice& slice, const Box& part);
  void check_versions(bool steady) const;

  std::span<TensorSlice> slices_;
  std::vector<int64_t> versions_;
  std::vector<std::byte*> places_;  // Of the copies of slices in host memory.
  std::vector<std::shared_ptr<Array>> copies_;
  size_t threads_;
  size_t device_budget_;

  std::byte* pages_ = nullptr;  // What is free of them.
  PinnedBlocks& pinned_;
  size_t pinned_total_ = 0;
  size_t next_block_ = 0;
  MutableBytes block_;  // What is free of the current one.
  size_t block_size_ = 0;
  PendingCopies pending_;
};

}  // namespace torchcairn
