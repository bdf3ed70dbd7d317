#include "engine/snapshot.h"

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "graph/keys.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {

Snapshot::Snapshot(std::vector<TensorSlice>& slices, Scratch& buffer, size_t threads)
    : threads_(threads) {
  size_t size = 0;
  const Array* device_array = nullptr;
  for (const TensorSlice& slice : slices) {
    size += aligned_size(slice.bytes());
    if (slice.array->wants_pinned_memory()) device_array = slice.array;
  }
  std::byte* room = buffer.reserve(size, device_array);
  originals_.reserve(slices.size());
  for (TensorSlice& slice : slices) {
    originals_.push_back({slice, slice.array->version()});
    slice.array = &copies_.emplace_back(room, slice.stored_dtype, slice.box.shape);
    slice.local_origin.assign(slice.local_origin.size(), 0);
    room += aligned_size(slice.bytes());
  }
}

void Snapshot::copy(bool steady) {
  std::vector<std::pair<size_t, Box>> slabs;
  for (size_t i = 0; i < originals_.size(); ++i) {
    const TensorSlice& slice = originals_[i].slice;
    if (slice.spec->traits.steady != steady) continue;
    for_each_slab(whole(slice.box.shape),
                  static_cast<int64_t>(32 * kMiB / element_size(slice.stored_dtype)),
                  [&](const Box& slab) { slabs.emplace_back(i, slab); });
  }
  parallel_for(slabs.size(), threads_, [&](size_t job, size_t) {
    const auto& [i, slab] = slabs[job];
    const TensorSlice& slice = originals_[i].slice;
    copy_out(*slice.array, translate(slab, whole(slab.shape).origin, slice.local_origin),
             copies_[i].host_view()->from(slab.origin));
  });
  for (const auto& [slice, version] : originals_) {
    if (slice.spec->traits.steady != steady || slice.array->version() == version) continue;
    throw ConflictError(
        formatted("{} changed while it was being copied, so nothing was saved. With overlap, call "
                  "wait_for_snapshot() before changing parameters outside an optimizer step",
                  key_text(slice.key)));
  }
}

}  // namespace torchcairn
