#include "layout/sharding.h"

#include <algorithm>

#include "base/limits.h"
#include "base/text.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

struct Range {
  int64_t start;
  int64_t length;
};

// The indices of one axis that a process holds, in its local order.
using Indices = std::vector<Range>;

int64_t length_of(const Indices& indices) {
  int64_t length = 0;
  for (const Range& range : indices) length += range.length;
  return length;
}

// Part `index` of torch.chunk(range, parts).
Range chunk(Range range, int64_t parts, int64_t index) {
  const int64_t size = (range.length + parts - 1) / parts;
  const int64_t start = std::min(size * index, range.length);
  return {range.start + start, std::min(size, range.length - start)};
}

Indices shard(const Indices& indices, int64_t split_factor, int64_t parts, int64_t index) {
  const Range all{0, length_of(indices)};
  Indices kept;
  auto range = indices.begin();
  int64_t range_position = 0;
  for (int64_t split = 0; split < std::min(split_factor, all.length); ++split) {
    Range wanted = chunk(chunk(all, split_factor, split), parts, index);
    while (wanted.length > 0) {
      while (wanted.start >= range_position + range->length) range_position += range++->length;
      const int64_t skipped = wanted.start - range_position;
      const Range part{range->start + skipped, std::min(wanted.length, range->length - skipped)};
      if (!kept.empty() && kept.back().start + kept.back().length == part.start) {
        kept.back().length += part.length;
      } else {
        kept.push_back(part);
      }
      wanted = {wanted.start + part.length, wanted.length - part.length};
    }
  }
  return kept;
}

// The dimensions of the mesh in the order in which they cut, if that is all that the split factors
// say: each is then the number of shards that later dimensions have made of the axis by its turn.
std::optional<std::vector<size_t>> cutting_order(const Layout& layout) {
  const std::vector<Placement>& placements = layout.placements();
  std::vector<size_t> order;
  for (size_t dimension = placements.size(); dimension-- > 0;) {
    const Placement& own = placements[dimension];
    auto place = order.begin();
    int64_t shards = 1;
    for (; own.axis && shards < own.split_factor && place != order.end(); ++place) {
      if (placements[*place].axis == own.axis) shards *= layout.mesh().sizes()[*place];
    }
    if (own.axis && shards != own.split_factor) return std::nullopt;
    order.insert(place, dimension);
  }
  return order;
}

std::vector<Block> all_combinations(const std::vector<Indices>& axes) {
  std::vector<Block> blocks(1);
  for (const Indices& indices : axes) {
    if (blocks.size() * indices.size() > kMaxPiecesPerTensor) {
      throw UnsupportedError(formatted(
          "the layout cuts the tensor into more than {} pieces. Use smaller split factors",
          kMaxPiecesPerTensor));
    }
    std::vector<Block> longer;
    for (const Block& block : blocks) {
      int64_t position = 0;
      for (const Range& range : indices) {
        Block& next = longer.emplace_back(block);
        next.box.origin.push_back(range.start);
        next.box.shape.push_back(range.length);
        next.local_origin.push_back(position);
        position += range.length;
      }
    }
    blocks = std::move(longer);
  }
  return blocks;
}

void check_shape(const Shape& shape) {
  if (is_valid_shape(shape)) return;
  if (std::ranges::min(shape) < 0)
    throw InvalidArgumentError(shape_text(shape) + " is not a shape");
  throw UnsupportedError(
      formatted("the shape {} has too many dimensions or elements", shape_text(shape)));
}

bool joins_along(const std::vector<Box>& boxes, const Shape& local_shape, size_t axis) {
  int64_t left = local_shape[axis];
  for (const Box& box : boxes) {
    Shape expected = local_shape;
    expected[axis] = box.shape[axis];
    left -= box.shape[axis];
    if (box.shape != expected || left < 0) return false;
  }
  return left == 0;
}

}  // namespace

Sharding Sharding::of(const Layout& layout, const Shape& global_shape,
                      const std::optional<Shape>& coordinate, bool is_literal) {
  check_shape(global_shape);
  Sharding sharding{global_shape, {0}, {}, layout.to_string()};
  if (!coordinate) return sharding;
  const Shape& mesh_sizes = layout.mesh().sizes();
  if (!lies_within({*coordinate, Shape(mesh_sizes.size(), 1)}, mesh_sizes)) {
    throw InvalidArgumentError(formatted("{} is not a coordinate in the mesh {}",
                                         shape_text(*coordinate), layout.mesh().to_string()));
  }

  std::vector<Indices> axes;
  for (const int64_t size : global_shape) axes.push_back(size > 0 ? Indices{{0, size}} : Indices{});
  const auto order = is_literal ? std::nullopt : cutting_order(layout);
  for (size_t turn = 0; turn < mesh_sizes.size(); ++turn) {
    const size_t dimension = order ? (*order)[turn] : turn;
    const Placement& placement = layout.placements()[dimension];
    if (!placement.axis) continue;
    if (*placement.axis >= std::ssize(axes)) {
      throw InvalidArgumentError(
          formatted("the layout {} shards an axis that the shape {} does not have", sharding.layout,
                    shape_text(global_shape)));
    }
    Indices& indices = axes[*placement.axis];
    indices = shard(indices, order ? 1 : placement.split_factor, mesh_sizes[dimension],
                    (*coordinate)[dimension]);
  }
  sharding.local_shape.clear();
  for (const Indices& indices : axes) sharding.local_shape.push_back(length_of(indices));
  sharding.blocks = all_combinations(axes);
  return sharding;
}

Sharding Sharding::of(const std::vector<Box>& boxes, const Shape& global_shape,
                      const Shape& local_shape) {
  check_shape(global_shape);
  std::vector<Box> held;
  for (const Box& box : boxes) {
    if (!lies_within(box, global_shape)) {
      throw InvalidArgumentError(formatted("the box {} is not within the shape {}", box_text(box),
                                           shape_text(global_shape)));
    }
    if (volume(box.shape) > 0) held.push_back(box);
  }
  Sharding sharding{global_shape, local_shape, {}, {}};
  if (held.empty() && volume(local_shape) == 0) return sharding;
  if (held.size() == 1 && held[0].shape == local_shape) {
    sharding.blocks.push_back({held[0], Shape(local_shape.size(), 0)});
    return sharding;
  }
  for (size_t axis = 0; local_shape.size() == global_shape.size() && axis < local_shape.size();
       ++axis) {
    if (!joins_along(held, local_shape, axis)) continue;
    Shape position(local_shape.size(), 0);
    for (const Box& box : held) {
      sharding.blocks.push_back({box, position});
      position[axis] += box.shape[axis];
    }
    return sharding;
  }
  throw InvalidArgumentError(
      formatted("the local tensor has shape {}, which is not its boxes joined along one axis",
                shape_text(local_shape)));
}

Shape Layout::local_shape(const Shape& global_shape, const Shape& coordinate) const {
  return Sharding::of(*this, global_shape, coordinate).local_shape;
}

std::vector<Box> Layout::boxes(const Shape& global_shape, const Shape& coordinate) const {
  std::vector<Box> boxes;
  for (Block& block : Sharding::of(*this, global_shape, coordinate).blocks) {
    boxes.push_back(std::move(block.box));
  }
  return boxes;
}

}  // namespace torchcairn
