#include "engine/tensor_slice.h"

#include <deque>

#include "base/limits.h"
#include "base/parallel.h"
#include "engine/non_finite.h"
#include "format/hash.h"
#include "format/torch_frame.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

void for_each_slab_of(const TensorSlice& slice, size_t bytes,
                      const std::function<void(const Box&)>& visit) {
  for_each_slab({slice.local_origin, slice.box.shape},
                static_cast<int64_t>(bytes / element_size(slice.stored_dtype)), visit);
}

}  // namespace

uint64_t TensorSlice::bytes() const { return volume(box.shape) * element_size(stored_dtype); }

bool TensorSlice::is_weight() const { return spec->traits.parameter || is_named_like_weights(key); }

TensorSlice TensorSlice::narrowed(const Box& inner) const {
  return {tensor,
          key,
          spec,
          stored_dtype,
          inner,
          array,
          translate(inner, box.origin, local_origin).origin};
}

// The slabs that are on devices, in order. One buffer of them is on its way while the stream takes
// those of the other.
class SliceStream::Downloads {
 public:
  Downloads(std::span<const TensorSlice* const> slices, SliceStream& stream)
      : stream_(stream), ring_(stream.ring_) {
    for (const TensorSlice* slice : slices) {
      if (slice->array->device() == nullptr) continue;
      for_each_slab_of(*slice, ring_.capacity(),
                       [&](const Box& slab) { waiting_.emplace_back(slice, slab); });
    }
    if (waiting_.empty()) return;
    stream_.flush();
    ring_.turn();
    start_some();
  }

  MutableBytes next() {
    if (arrived_.empty()) {
      stream_.flush();  // The stream refers to the buffer that is filled next.
      PendingCopies& copies = ring_.pending();
      arrived_ = std::exchange(started_, {});
      ring_.turn();
      start_some();
      copies.wait();
    }
    const MutableBytes bytes = arrived_.front();
    arrived_.pop_front();
    return bytes;
  }

 private:
  void start_some() {
    for (; !waiting_.empty(); waiting_.pop_front()) {
      const auto& [slice, slab] = waiting_.front();
      const size_t size = volume(slab.shape) * element_size(slice->stored_dtype);
      if (!ring_.has_room_for(size)) return;
      std::byte* room = ring_.take(size, *slice->array->device());
      start_copy_out(*slice->array, slab, HostView::dense(room, slice->stored_dtype, slab.shape),
                     ring_.pending());
      started_.emplace_back(room, size);
    }
  }

  SliceStream& stream_;
  PinnedRing& ring_;
  std::deque<std::pair<const TensorSlice*, Box>> waiting_;
  std::deque<MutableBytes> started_;
  std::deque<MutableBytes> arrived_;
};

void SliceStream::add(std::span<const TensorSlice* const> slices, const Observer& observe) {
  Downloads downloads(slices, *this);
  for (size_t i = 0; i < slices.size(); ++i) {
    const bool is_on_device = slices[i]->array->device() != nullptr;
    for_each_slab_of(*slices[i], is_on_device ? ring_.capacity() : window_, [&](const Box& slab) {
      runs_.clear();
      is_on_device ? runs_.push_back(downloads.next()) : stage(*slices[i], slab);
      for (const MutableBytes run : runs_) {
        observe(i, run);
        add(run);
      }
      if (2 * queued_bytes_ > window_) flush();
    });
  }
}

void SliceStream::stage(const TensorSlice& slice, const Box& slab) {
  if (append_direct_runs(*slice.array, slab, slice.stored_dtype, runs_)) return;
  const size_t size = volume(slab.shape) * element_size(slice.stored_dtype);
  if (scratch_used_ + size > window_) flush();
  std::byte* staged = scratch_.reserve(window_) + scratch_used_;
  scratch_used_ += aligned_size(size);
  copy_out(*slice.array, slab, HostView::dense(staged, slice.stored_dtype, slab.shape));
  runs_.emplace_back(staged, size);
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

std::vector<SliceDigest> digest_slices(std::span<const TensorSlice* const> slices,
                                       uint64_t chunk_size, SliceStream& stream,
                                       const std::function<void(const TensorSlice&)>& on_end,
                                       bool with_crc) {
  constexpr size_t kCachedBytes = 64 * kKiB;  // The search finds them where hashing has left them.
  std::vector<SliceDigest> digests(slices.size());
  std::optional<ChunkHasher> hasher;
  uint64_t left = 0;
  stream.add(slices, [&](size_t i, Bytes bytes) {
    const TensorSlice& slice = *slices[i];
    std::optional<NonFinite>& found = digests[i].non_finite;
    if (!hasher || left == 0) {
      left = slice.bytes();
      hasher.emplace(left, std::min(chunk_size, left), digests[i].hashes);
      if (slice.is_weight()) found.emplace();
    }
    while (!bytes.empty()) {
      const size_t to_boundary = kCachedBytes - (slice.bytes() - left) % kCachedBytes;
      const Bytes part =
          found || with_crc ? bytes.first(std::min(bytes.size(), to_boundary)) : bytes;
      hasher->update(part);
      if (with_crc) digests[i].crc = extend_crc(digests[i].crc, part);
      if (found) count_non_finite(part, slice.stored_dtype, *found);
      left -= part.size();
      bytes = bytes.subspan(part.size());
    }
    if (left == 0 && found && found->count > 0) found->key = slice.key;
    if (left == 0 && on_end) on_end(slice);
  });
  return digests;
}

}  // namespace torchcairn
