// at::Tensor as the engine's Array, and PyTorch's accelerators as its Devices.
#pragma once

#include <ATen/core/Tensor.h>

#include "engine/array.h"

namespace torchcairn {

at::ScalarType scalar_type_of(DType dtype);
// Throws UnsupportedError.
DType dtype_of(at::ScalarType type);

// Each accelerator has one stream for all copies. This makes it wait for what is queued on this
// thread's stream by now. Call it before copying a tensor that such work may use. Throws
// UnsupportedError while that stream is captured into a graph.
void order_copies_after_caller(c10::Device device);

// Whether TensorArray::borrow() serves for it. Others are copied before a save returns.
bool can_be_steady(const at::Tensor& tensor);

// Holds the tensor's present memory, even if the tensor is given other memory later.
class TensorArray final : public Array {
 public:
  explicit TensorArray(at::Tensor tensor);

  const at::Tensor& tensor() const { return tensor_; }
  // A view of the region. For use in inference mode.
  at::Tensor region(const Box& box) const;
  // The array's version also grows with that of `owner`, such as the DTensor whose shard this is.
  void watch(const at::Tensor& owner);

  const HostView* host_view() const override { return view_.data != nullptr ? &view_ : nullptr; }
  const void* address() const override;
  std::optional<Footprint> footprint() const override;
  std::shared_ptr<Array> laid_over(std::byte* data) const override;
  Device* device() const override { return device_; }
  void read(const Box& box, const HostView& out) const override;
  void write(const Box& box, const HostView& in) override;
  std::shared_ptr<Array> borrow() const override;
  void outlive_queued_copies() const override;
  std::unique_ptr<WeakArray> weak() const override;
  int64_t version() const override;
  void mark_written() override;

 private:
  at::Tensor tensor_;
  at::Tensor alias_;
  Device* device_ = nullptr;
  HostView view_;
  std::vector<c10::VariableVersion> owners_;
};

}  // namespace torchcairn
