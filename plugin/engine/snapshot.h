#pragma once

#include "engine/baseline.h"
#include "engine/pinned_memory.h"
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
  using Look = std::function<void(const TensorSlice&)>;

  // About `device_bytes` of its slices will be on devices. `memory` must outlive it.
  // `device_budget` bounds what a copy needs on a device, to cast or to gather. With a baseline,
  // slices in host memory are copied into that.
  Snapshot(size_t device_bytes, SnapshotMemory& memory, size_t threads, size_t device_budget,
           Baseline* baseline = nullptr)
      : threads_(threads),
        device_budget_(device_budget),
        baseline_(baseline),
        memory_(memory),
        pinned_expected_(device_bytes) {}

  // Call all three, in this order.
  // This does not wait for devices. It holds back the caller's further work on them instead.
  void copy_unsteady(std::vector<TensorSlice> slices);
  // `look` runs just before and just after each copy on the host, on several threads.
  void copy_steady(std::vector<TensorSlice> slices, const Look& look);
  // All slices, which now lie in the snapshot and no longer need the live arrays.
  std::vector<TensorSlice> take_copies();

  // These two are for the time between the last two of those. The slices are still of live arrays.
  const std::vector<TensorSlice>& slices() const { return slices_; }
  void read_element(size_t slice, const Shape& point, std::byte* out) const;

 private:
  bool goes_to_baseline(const TensorSlice& slice) const {
    return baseline_ != nullptr && slice.array->device() == nullptr && !slice.is_for_exposed_file;
  }
  void start(std::vector<TensorSlice> slices, Scratch& pages, const Look& look);
  void copy_on_host(size_t index, const Box* slab) const;
  std::shared_ptr<Array> start_download(const TensorSlice& slice);
  std::shared_ptr<Array> download_part(const TensorSlice& slice, const Box& part);

  std::vector<TensorSlice> slices_;
  std::vector<std::byte*> places_;  // Of the copies of slices in host memory.
  std::vector<std::shared_ptr<Array>> copies_;
  size_t threads_;
  size_t device_budget_;
  Baseline* baseline_;

  SnapshotMemory& memory_;
  size_t pinned_expected_;
  size_t pinned_total_ = 0;
  size_t next_block_ = 0;
  MutableBytes block_;  // What is free of the current one.
  size_t block_size_ = 0;
  PendingCopies pending_;
};

}  // namespace torchcairn
