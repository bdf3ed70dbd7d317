// An array with its axes in the order in which a tensor had them in memory.
#pragma once

#include "engine/array.h"
#include "layout/memory_order.h"

namespace torchcairn {

Shape in_order(const Shape& by_axis, const MemoryOrder& order);
Box in_order(const Box& box, const MemoryOrder& order);

class ReorderedArray final : public Array {
 public:
  // `array` must outlive it.
  ReorderedArray(Array& array, MemoryOrder order);

  const HostView* host_view() const override { return view_ ? &*view_ : nullptr; }
  Device* device() const override { return array_.device(); }
  void read(const Box& region, const HostView& out) const override {
    array_.read(by_axis(region), {out.data, out.dtype, by_axis(out.strides)});
  }
  void write(const Box& region, const HostView& in) override {
    array_.write(by_axis(region), {in.data, in.dtype, by_axis(in.strides)});
  }
  void mark_written() override { array_.mark_written(); }

 private:
  Shape by_axis(const Shape& ordered) const;
  Box by_axis(const Box& box) const { return {by_axis(box.origin), by_axis(box.shape)}; }

  Array& array_;
  MemoryOrder order_;
  std::optional<HostView> view_;
};

}  // namespace torchcairn
