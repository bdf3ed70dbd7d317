#include "engine/reordered_array.h"

namespace torchcairn {

Shape in_order(const Shape& by_axis, const MemoryOrder& order) {
  Shape ordered;
  for (const char axis : order) ordered.push_back(by_axis.at(axis));
  return ordered;
}

Box in_order(const Box& box, const MemoryOrder& order) {
  return {in_order(box.origin, order), in_order(box.shape, order)};
}

ReorderedArray::ReorderedArray(Array& array, MemoryOrder order)
    : Array(array.dtype(), in_order(array.shape(), order)),
      array_(array),
      order_(std::move(order)) {
  if (const HostView* view = array.host_view())
    view_ = {view->data, view->dtype, in_order(view->strides, order_)};
}

Shape ReorderedArray::by_axis(const Shape& ordered) const {
  Shape numbers(ordered.size());
  for (size_t i = 0; i < order_.size(); ++i) numbers[order_[i]] = ordered[i];
  return numbers;
}

}  // namespace torchcairn
