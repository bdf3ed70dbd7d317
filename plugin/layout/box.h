// Arithmetic on shapes and boxes.
#pragma once

#include <functional>

#include "torchcairn/layout.h"

namespace torchcairn {

// Whether the rank and element count are within the limits, and no size is negative. The other
// functions assume this.
bool is_valid_shape(const Shape& shape);
// Whether `box` is a well-formed part of a tensor of `shape`.
bool lies_within(const Box& box, const Shape& shape);

int64_t volume(const Shape& shape);
Box whole(const Shape& shape);

// Nothing if they share no element.
std::optional<Box> intersect(const Box& a, const Box& b);

// Where `box` lies once the point `from` is moved to `to`.
Box translate(Box box, const Shape& from, const Shape& to);

// Row-major strides, in elements.
Shape dense_strides(const Shape& shape);
int64_t offset_of(const Shape& point, const Shape& strides);

// Cuts `box` into slabs of at most `max_elements` that follow each other in row-major order.
void for_each_slab(const Box& box, int64_t max_elements,
                   const std::function<void(const Box&)>& visit);

// Cuts the elements from `first` to `end` of a box, in row-major order, into a few boxes.
void for_each_box_between(const Box& box, int64_t first, int64_t end,
                          const std::function<void(const Box&)>& visit);

// "[4, 6]" and "[0:2, 0:6]".
std::string shape_text(const Shape& shape);
std::string box_text(const Box& box);

}  // namespace torchcairn
