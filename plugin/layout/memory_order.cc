#include "layout/memory_order.h"

#include <algorithm>
#include <numeric>

namespace torchcairn {
namespace {

MemoryOrder ascending_axes(size_t rank) {
  MemoryOrder order(rank, 0);
  std::iota(order.begin(), order.end(), char{0});
  return order;
}

}  // namespace

MemoryOrder memory_order(std::span<const int64_t> shape, std::span<const int64_t> strides) {
  if (shape.size() < 2 || std::ranges::count(strides, 0) > 0) return {};
  MemoryOrder order = ascending_axes(shape.size());
  // An axis of size 1 has the stride of the one outside it.
  std::ranges::sort(order, std::greater(), [&](unsigned char axis) {
    return std::tuple(strides[axis], shape[axis] > 1, -int{axis});
  });
  return order;
}

bool is_valid_order(const MemoryOrder& order, size_t rank) {
  return order.empty() || std::ranges::is_permutation(order, ascending_axes(rank));
}

bool is_row_major(const MemoryOrder& order) { return std::ranges::is_sorted(order); }

Shape strides_in_order(const Shape& shape, const MemoryOrder& order) {
  Shape strides(shape.size());
  uint64_t stride = 1;  // Overflows only for an empty tensor.
  for (size_t i = order.size(); i-- > 0;) {
    const auto axis = static_cast<unsigned char>(order[i]);
    strides[axis] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

}  // namespace torchcairn
