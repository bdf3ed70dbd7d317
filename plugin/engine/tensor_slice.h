#pragma once

#include "engine/scratch.h"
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

  uint64_t bytes() const;
  // The slice that is `inner`, a box within this one's.
  TensorSlice narrowed(const Box& inner) const;
};

// Presents slices as bytes in row-major order: in place where they lie, or else staged.
class SliceStream {
 public:
  using Sink = std::function<void(std::span<const Bytes>)>;

  // `sink` gets about `window` bytes at a time, so that small slices travel together.
  SliceStream(size_t window, Sink sink) : window_(window), sink_(std::move(sink)) {}

  // `observe` sees each stretch of the slice just before it is queued, while it is in the cache.
  void add(const TensorSlice& slice, const std::function<void(Bytes)>& observe);
  // The bytes must stay until the next flush.
  void add(Bytes bytes);
  void flush();

 private:
  size_t window_;
  Sink sink_;
  Scratch scratch_;
  size_t scratch_used_ = 0;
  bool staged_for_device_ = false;
  std::vector<MutableBytes> runs_;
  std::vector<Bytes> queued_;
  size_t queued_bytes_ = 0;
};

// The hashes of a slice's chunks.
std::string hash_slice(const TensorSlice& slice, uint64_t chunk_size, SliceStream& stream);

}  // namespace torchcairn
