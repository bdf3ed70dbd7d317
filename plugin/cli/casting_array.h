#pragma once

#include "engine/array.h"

namespace torchcairn::cli {

// A dense array that owns its memory, and converts between floating-point types as PyTorch does.
class CastingArray final : public Array {
 public:
  CastingArray(DType dtype, const Shape& shape);

  const HostView* host_view() const override { return &view_; }
  void read(const Box& region, const HostView& out) const override;
  void write(const Box& region, const HostView& in) override;

 private:
  HostMemory memory_;
  HostView view_;
};

}  // namespace torchcairn::cli
