#pragma once

#include "engine/pinned_memory.h"
#include "engine/scratch.h"
#include "format/summary.h"
#include "graph/graph.h"

namespace torchcairn {

// A box of a tensor that this process is to write, and where its elements are.
struct TensorSlice {
  TensorId tensor = kNoId;
  std::string_view key{};
  const TensorSpec* spec = nullptr;
  DType stored_dtype = DType::kUInt8;
  Box box{};
  const Array* array = nullptr;
  Shape local_origin{};
  bool is_for_exposed_file = false;  // Such a slice is stored as one piece.

  uint64_t bytes() const;
  // Whether a save looks for NaN in it.
  bool is_weight() const;
  // The slice that is `inner`, a box within this one's.
  TensorSlice narrowed(const Box& inner) const;
};

// Presents slices as bytes in row-major order: in place where they lie, or else staged.
class SliceStream {
 public:
  using Sink = std::function<void(std::span<const Bytes>)>;

  // Sees each stretch of the nth slice just before it is queued, while it is in the cache.
  using Observer = std::function<void(size_t, Bytes)>;

  // `sink` gets about a window of bytes at a time, so that small slices travel together.
  SliceStream(const Workload& workload, Sink sink)
      : window_(workload.window), sink_(std::move(sink)), ring_(workload.pinned) {}

  // Slices on devices are copied ahead of their turn, so pass as many at once as there are.
  void add(std::span<const TensorSlice* const> slices, const Observer& observe);
  // The bytes must stay until the next flush.
  void add(Bytes bytes);
  void flush();

 private:
  class Downloads;

  // Fills `runs_` with a slab of a slice in host memory.
  void stage(const TensorSlice& slice, const Box& slab);

  size_t window_;
  Sink sink_;
  Scratch scratch_;
  size_t scratch_used_ = 0;
  PinnedRing ring_;
  std::vector<MutableBytes> runs_;
  std::vector<Bytes> queued_;
  size_t queued_bytes_ = 0;
};

struct SliceDigest {
  std::string hashes;                   // Of its chunks.
  std::optional<NonFinite> non_finite;  // Only for weights.
  uint32_t crc = 0;                     // As a zip archive wants it, if that was asked for.
};

// One for each slice. `on_end` hears of each slice's last byte.
std::vector<SliceDigest> digest_slices(std::span<const TensorSlice* const> slices,
                                       uint64_t chunk_size, SliceStream& stream,
                                       const std::function<void(const TensorSlice&)>& on_end = {},
                                       bool with_crc = false);

}  // namespace torchcairn
