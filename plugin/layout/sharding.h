#pragma once

#include "torchcairn/layout.h"

namespace torchcairn {

// A box of the whole tensor, and where it starts in the local one.
struct Block {
  Box box;
  Shape local_origin;

  bool operator==(const Block&) const = default;
};

// What one process holds of a tensor. The factories throw InvalidArgumentError.
struct Sharding {
  Shape global_shape;
  Shape local_shape;
  std::vector<Block> blocks;  // None is empty.
  std::string layout;         // Only describes; empty for a tensor sharded by hand.

  // Without a coordinate the process is outside the mesh, and holds nothing. With `is_literal`,
  // strided shards never stand for an order of the mesh's dimensions.
  static Sharding of(const Layout& layout, const Shape& global_shape,
                     const std::optional<Shape>& coordinate, bool is_literal = false);

  // The local tensor is the boxes, joined along one axis.
  static Sharding of(const std::vector<Box>& boxes, const Shape& global_shape,
                     const Shape& local_shape);

  bool operator==(const Sharding&) const = default;
};

}  // namespace torchcairn
