#include "interop/archives/view.h"

#include <algorithm>
#include <ranges>

#include "base/dtype.h"
#include "base/parallel.h"
#include "interop/file_source.h"
#include "layout/box.h"

namespace torchcairn::archives {
namespace {

void swap_byte_order(MutableBytes bytes, DType dtype) {
  const size_t size = element_size(dtype) / (is_complex(dtype) ? 2 : 1);
  for (size_t i = 0; i < bytes.size(); i += size) std::ranges::reverse(bytes.subspan(i, size));
}

}  // namespace

bool View::is_valid() const {
  if (!is_storable(shape, element_size(dtype)) || strides.size() != shape.size()) return false;
  if (volume(shape) == 0) return true;
  int64_t last = offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    int64_t reach = 0;
    if (strides[axis] < 0 || __builtin_mul_overflow(shape[axis] - 1, strides[axis], &reach) ||
        __builtin_add_overflow(last, reach, &last)) {
      return false;
    }
  }
  return offset >= 0 &&
         std::cmp_less(last, (record ? record->size : literal.size()) / element_size(dtype));
}

bool View::is_dense() const {
  if (!record || is_big_endian) return false;
  const Shape dense = dense_strides(shape);
  return std::ranges::all_of(std::views::iota(size_t{0}, shape.size()), [&](size_t axis) {
    return shape[axis] == 1 || strides[axis] == dense[axis];
  });
}

void gather(const View& view, const RecordReader& read, const Block& block, Array& array,
            Scratch& scratch, size_t window) {
  const auto element = static_cast<int64_t>(element_size(view.dtype));
  const int64_t room = static_cast<int64_t>(window) / element;
  std::vector<Box> ahead;
  if (volume(block.box.shape) > 0) ahead.push_back(block.box);
  while (!ahead.empty()) {
    throw_if_cancelled();
    Box box = std::move(ahead.back());
    ahead.pop_back();
    Shape reaches;
    int64_t span = 1;
    for (size_t axis = 0; axis < box.shape.size(); ++axis)
      span += reaches.emplace_back((box.shape[axis] - 1) * view.strides[axis]);

    if (span <= room && volume(box.shape) <= room) {
      const MutableBytes bytes(scratch.reserve(window), span * element);
      read((view.offset + offset_of(box.origin, view.strides)) * element, bytes);
      if (view.is_big_endian) swap_byte_order(bytes, view.dtype);
      copy_in(array, translate(box, block.box.origin, block.local_origin),
              {bytes.data(), view.dtype, view.strides});
      continue;
    }
    // Halving the axis that reaches furthest reads the file in order, whatever the strides.
    const Shape& weights = span > room ? reaches : box.shape;
    const size_t axis = std::ranges::max_element(weights) - weights.begin();
    Box later = box;
    box.shape[axis] /= 2;
    later.origin[axis] += box.shape[axis];
    later.shape[axis] -= box.shape[axis];
    ahead.push_back(std::move(later));
    ahead.push_back(std::move(box));
  }
}

}  // namespace torchcairn::archives
