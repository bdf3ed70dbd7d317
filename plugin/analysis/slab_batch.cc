#include "analysis/slab_batch.h"

#include "layout/box.h"

namespace torchcairn {

bool SlabBatch::fits(TensorId tensor, const Box& slab) const {
  constexpr size_t kMostSlabs = 4096;  // Bounds the bookkeeping for tiny tensors.
  return requests_.size() < kMostSlabs &&
         used_ + volume(slab.shape) * element_bytes(tensor) <= room_;
}

Elements SlabBatch::add(TensorId tensor, std::string_view key, const Box& slab) {
  std::byte* data = memory_.get() + used_;
  used_ += aligned_size(volume(slab.shape) * element_bytes(tensor));
  HostArray& array = arrays_.emplace_back(data, spec(tensor).stored_dtype, slab.shape);
  requests_.push_back({tensor, key, &array, {{slab, whole(slab.shape).origin}}});
  return {array.dtype(), data};
}

void SlabBatch::read(const IoOptions& options) {
  source_.read(requests_, options);
  requests_.clear();
  arrays_.clear();
  used_ = 0;
}

}  // namespace torchcairn
