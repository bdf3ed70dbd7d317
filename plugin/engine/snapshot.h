#pragma once

#include "engine/pinned_blocks.h"
#include "engine/tensor_slice.h"

namespace torchcairn {

// Outlives a snapshot, so that the next one need not fault in or pin any memory.
struct SnapshotMemory {
  Scratch unsteady_pages;
  Scratch steady_pages;
  std::shared_ptr<PinnedBlocks> pinned = std::make_shared<PinnedBlocks>();
};

// A copy of slices in host memory, so that their owners may change while they are written. Dropping
// it waits for the copies that are queued on devices.
class Snapshot {
 public:
  // Copies nothing yet. All slices will be of the arrays of `watched`, and about `device_bytes` of
  // them on devices. `memory` must outlive it. `device_budget` bounds what a copy needs on a
  // device, to cast or to gather.
  Snapshot(std::span<const TensorSlice> watched, size_t device_bytes, SnapshotMemory& memory,
           size_t threads, size_t device_budget);

  // Call all three, in this order. The first two throw ConflictError if an array of their sort has
  // visibly changed since the constructor.
  // This does not wait for devices. It holds back the caller's further work on them instead.
  void copy_unsteady(std::vector<TensorSlice> slices);
  void copy_steady(std::vector<TensorSlice> slices);
  // All slices, which now lie in the snapshot and no longer need the live arrays.
  std::vector<TensorSlice> take_copies();

 private:
  struct Watched {
    const Array* array;
    std::string_view key;
    int64_t version;
    bool is_steady;
  };

  void start(std::vector<TensorSlice> slices, Scratch& pages);
  void copy_on_host(size_t index, const Box* slab) const;
  std::shared_ptr<Array> start_download(const TensorSlice& slice);
  std::shared_ptr<Array> download_part(const TensorSlice& slice, const Box& part);
  void check_versions(bool steady) const;

  std::vector<Watched> watched_;
  std::vector<TensorSlice> slices_;
  std::vector<std::byte*> places_;  // Of the copies of slices in host memory.
  std::vector<std::shared_ptr<Array>> copies_;
  size_t threads_;
  size_t device_budget_;

  SnapshotMemory& memory_;
  size_t pinned_expected_;
  size_t pinned_total_ = 0;
  size_t next_block_ = 0;
  MutableBytes block_;  // What is free of the current one.
  size_t block_size_ = 0;
  PendingCopies pending_;
};

}  // namespace torchcairn
