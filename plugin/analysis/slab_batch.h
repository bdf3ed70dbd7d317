#pragma once

#include <deque>

#include "restore/source.h"

namespace torchcairn {

// Dense elements in host memory.
struct Elements {
  DType dtype = DType::kUInt8;
  const std::byte* data = nullptr;
  size_t size = element_size(dtype);

  const std::byte* at(size_t index) const { return data + index * size; }
};

// Slabs of a checkpoint's tensors in a buffer of fixed size, so that small ones are read together.
// The source must outlive it.
class SlabBatch {
 public:
  SlabBatch(Source& source, size_t room)
      : source_(source), room_(room), memory_(allocate_pages(aligned_size(room))) {}

  const TensorSpec& spec(TensorId tensor) const { return source_.graph().tensors[tensor]; }
  size_t element_bytes(TensorId tensor) const { return element_size(spec(tensor).stored_dtype); }

  bool fits(TensorId tensor, const Box& slab) const;
  // The slab must fit, and the key must last until read().
  Elements add(TensorId tensor, std::string_view key, const Box& slab);
  // Reads what was added. The elements stay valid until the next read().
  void read(const IoOptions& options);

 private:
  Source& source_;
  size_t room_;
  HostMemory memory_;
  size_t used_ = 0;
  std::deque<HostArray> arrays_;
  std::vector<ReadRequest> requests_;
};

// How many elements one thread works on at a time.
constexpr size_t kElementsPerJob = size_t{256} << 10U;
// How many of those it widens at once.
constexpr size_t kElementsPerBlock = 512;

}  // namespace torchcairn
