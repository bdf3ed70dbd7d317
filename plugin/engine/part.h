#pragma once

#include "engine/scratch.h"
#include "graph/graph.h"

namespace torchcairn {

// A box of a tensor that this process is to write, and where its elements are.
struct Part {
  TensorId tensor = kNoId;
  std::string_view key{};
  const TensorSpec* spec = nullptr;
  DType stored_dtype = DType::kUInt8;
  Box box{};
  const Array* array = nullptr;
  Shape local_origin{};

  uint64_t bytes() const;
  // The part that is `inner`, a box within this one's.
  Part narrowed(const Box& inner) const;
};

// Presents parts as bytes in row-major order: in place where they lie, or else staged.
class PartStream {
 public:
  using Sink = std::function<void(std::span<const Bytes>)>;

  // `sink` gets about `window` bytes at a time, so that small parts travel together.
  PartStream(size_t window, Sink sink) : window_(window), sink_(std::move(sink)) {}

  // `observe` sees each stretch of the part just before it is queued, while it is in the cache.
  void add(const Part& part, const std::function<void(Bytes)>& observe);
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

// The hashes of a part's chunks.
std::string hash_part(const Part& part, uint64_t chunk_size, PartStream& stream);

}  // namespace torchcairn
