#include "checkpoint/broadcast.h"

#include <algorithm>

#include "base/limits.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

// Packs slabs into a buffer, so that small tensors travel together.
class Shuttle {
 public:
  Shuttle(GroupOperation& operation, size_t capacity)
      : operation_(operation), capacity_(capacity), buffer_(allocate_pages(capacity)) {}

  void add(Array& array, int root) {
    const size_t element = element_size(array.dtype());
    for_each_slab(
        whole(array.shape()), static_cast<int64_t>(capacity_ / element), [&](const Box& slab) {
          const size_t size = aligned_size(volume(slab.shape) * element);
          if (used_ + size > capacity_) send(root);
          cargo_.push_back(
              {&array, slab, HostView::dense(buffer_.get() + used_, array.dtype(), slab.shape)});
          used_ += size;
        });
  }

  void send(int root) {
    if (cargo_.empty()) return;
    const bool sends = operation_.rank() == root;
    for (const Slab& slab : cargo_) {
      if (sends) copy_out(*slab.array, slab.region, slab.packed);
    }
    operation_.broadcast({buffer_.get(), used_}, root);
    for (const Slab& slab : cargo_) {
      if (!sends) copy_in(*slab.array, slab.region, slab.packed);
    }
    cargo_.clear();
    used_ = 0;
  }

 private:
  struct Slab {
    Array* array;
    Box region;
    HostView packed;
  };

  GroupOperation& operation_;
  size_t capacity_;
  HostMemory buffer_;
  size_t used_ = 0;
  std::vector<Slab> cargo_;
};

}  // namespace

void choose_readers(Replicas& replicas, const Graph& saved, int world_size) {
  std::vector<uint64_t> loads(world_size);
  for (auto& [tensor, replica] : replicas) {
    const auto idlest = std::ranges::min_element(loads);
    replica.reader = static_cast<int>(idlest - loads.begin());
    *idlest += saved.tensors[tensor].stored_bytes();
  }
}

void broadcast_arrays(GroupOperation& operation, const Replicas& replicas,
                      const IoOptions& options) {
  // Rank 0's budget sets the size, because all ranks must cut the slabs alike.
  const Value capacity = operation.from_first(
      Round::kMore, [&] { return aligned_size(std::min(options.memory_budget / 8, 16 * kMiB)); });
  Shuttle shuttle(operation, capacity.as_int());
  for (int root = 0; root < operation.size(); ++root) {
    for (const auto& [tensor, replica] : replicas) {
      if (replica.reader == root) shuttle.add(*replica.array, root);
    }
    shuttle.send(root);
  }
  operation.all(Round::kLast, [] {});
}

}  // namespace torchcairn
