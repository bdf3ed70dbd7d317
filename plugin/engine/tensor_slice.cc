#include "engine/tensor_slice.h"

#include "base/parallel.h"
#include "format/hash.h"
#include "layout/box.h"

namespace torchcairn {

uint64_t TensorSlice::bytes() const { return volume(box.shape) * element_size(stored_dtype); }

TensorSlice TensorSlice::narrowed(const Box& inner) const {
  return {tensor,
          key,
          spec,
          stored_dtype,
          inner,
          array,
          translate(inner, box.origin, local_origin).origin};
}

void SliceStream::add(const TensorSlice& slice, const std::function<void(Bytes)>& observe) {
  const size_t element = element_size(slice.stored_dtype);
  const auto slab_elements = static_cast<int64_t>(window_ / element);
  for_each_slab({slice.local_origin, slice.box.shape}, slab_elements, [&](const Box& slab) {
    runs_.clear();
    if (!append_direct_runs(*slice.array, slab, slice.stored_dtype, runs_)) {
      const size_t size = volume(slab.shape) * element;
      const bool newly_pinned = slice.array->wants_pinned_memory() && !staged_for_device_;
      if (scratch_used_ + size > window_ || newly_pinned) flush();
      staged_for_device_ |= newly_pinned;
      std::byte* staged = scratch_.reserve(window_, slice.array) + scratch_used_;
      scratch_used_ += aligned_size(size);
      copy_out(*slice.array, slab, HostView::dense(staged, slice.stored_dtype, slab.shape));
      runs_.emplace_back(staged, size);
    }
    for (const MutableBytes run : runs_) {
      observe(run);
      add(run);
    }
    if (2 * queued_bytes_ > window_) flush();
  });
}

void SliceStream::add(Bytes bytes) {
  queued_.push_back(bytes);
  queued_bytes_ += bytes.size();
}

void SliceStream::flush() {
  throw_if_cancelled();
  if (!queued_.empty()) sink_(queued_);
  note_progress();
  queued_.clear();
  queued_bytes_ = 0;
  scratch_used_ = 0;
}

std::string hash_slice(const TensorSlice& slice, uint64_t chunk_size, SliceStream& stream) {
  std::string hashes;
  ChunkHasher hasher(slice.bytes(), chunk_size, hashes);
  stream.add(slice, [&](Bytes bytes) { hasher.update(bytes); });
  return hashes;
}

}  // namespace torchcairn
