#include "layout/box.h"

#include <algorithm>

#include "base/limits.h"
#include "base/text.h"

namespace torchcairn {

bool is_valid_shape(const Shape& shape) {
  if (shape.size() > kMaxTensorRank) return false;
  // A zero counts as one, so that the strides of an empty tensor cannot overflow either.
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count)) return false;
  }
  return count <= kMaxTensorElements;
}

bool lies_within(const Box& box, const Shape& shape) {
  if (box.origin.size() != shape.size() || box.shape.size() != shape.size()) return false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t start = box.origin[axis];
    if (start < 0 || box.shape[axis] < 0 || box.shape[axis] > shape[axis] - start) return false;
  }
  return true;
}

int64_t volume(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

std::optional<Box> intersect(const Box& a, const Box& b) {
  const auto start = [&](size_t axis) { return std::max(a.origin[axis], b.origin[axis]); };
  const auto stop = [&](size_t axis) {
    return std::min(a.origin[axis] + a.shape[axis], b.origin[axis] + b.shape[axis]);
  };
  // Most pairs miss, and should do so without allocating.
  for (size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (start(axis) >= stop(axis)) return std::nullopt;
  }
  Box common = a;
  for (size_t axis = 0; axis < a.shape.size(); ++axis) {
    common.origin[axis] = start(axis);
    common.shape[axis] = stop(axis) - start(axis);
  }
  return common;
}

Box translate(Box box, const Shape& from, const Shape& to) {
  for (size_t axis = 0; axis < from.size(); ++axis) box.origin[axis] += to[axis] - from[axis];
  return box;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

int64_t offset_of(const Shape& point, const Shape& strides) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < point.size(); ++axis) offset += point[axis] * strides[axis];
  return offset;
}

void for_each_slab(const Box& box, int64_t max_elements,
                   const std::function<void(const Box&)>& visit) {
  const int64_t count = volume(box.shape);
  if (count == 0) return;
  if (count <= std::max<int64_t>(max_elements, 1)) {
    visit(box);
    return;
  }
  size_t axis = 0;
  while (box.shape[axis] == 1) ++axis;
  const int64_t rows = box.shape[axis];
  const int64_t rows_per_slab = std::max<int64_t>(max_elements / (count / rows), 1);
  Box slab = box;
  for (int64_t row = 0; row < rows; row += rows_per_slab) {
    slab.origin[axis] = box.origin[axis] + row;
    slab.shape[axis] = std::min(rows_per_slab, rows - row);
    for_each_slab(slab, max_elements, visit);
  }
}

void for_each_box_between(const Box& box, int64_t first, int64_t end,
                          const std::function<void(const Box&)>& visit) {
  const Shape strides = dense_strides(box.shape);
  for (Box part = box; first < end; first += volume(part.shape)) {
    bool is_whole = false;  // Along the axes after the one on which the part runs.
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      const int64_t start = first / strides[axis] % box.shape[axis];
      const int64_t fitting = first % strides[axis] == 0 ? (end - first) / strides[axis] : 0;
      part.origin[axis] = box.origin[axis] + start;
      part.shape[axis] =
          is_whole ? box.shape[axis] : std::clamp<int64_t>(fitting, 1, box.shape[axis] - start);
      is_whole |= fitting > 0;
    }
    visit(part);
  }
}

std::string shape_text(const Shape& shape) { return formatted("[{}]", join(shape, ", ")); }

std::string box_text(const Box& box) {
  std::vector<std::string> ranges;
  for (size_t axis = 0; axis < std::min(box.origin.size(), box.shape.size()); ++axis) {
    int64_t stop = 0;
    const bool overflows = __builtin_add_overflow(box.origin[axis], box.shape[axis], &stop);
    ranges.push_back(formatted("{}:{}", box.origin[axis], overflows ? "" : std::to_string(stop)));
  }
  return formatted("[{}]", join(ranges, ", "));
}

}  // namespace torchcairn
