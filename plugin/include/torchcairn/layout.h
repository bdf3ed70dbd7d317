// How a tensor is spread over processes. These are plain values, free to copy and to share between
// threads. Constructors and parsers throw InvalidArgumentError.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "torchcairn/export.h"

namespace torchcairn {

using Shape = std::vector<int64_t>;

// A rectangular part of a tensor.
struct Box {
  Shape origin;
  Shape shape;

  auto operator<=>(const Box&) const = default;
};

// Ranks arranged in a grid with named dimensions, in row-major order.
class TORCHCAIRN_API Mesh {
 public:
  // Without `ranks`, the mesh holds 0, 1, 2, ...
  Mesh(std::vector<std::string> names, Shape sizes, std::vector<int64_t> ranks = {});

  // Reads "dp=2,tp=2", "tp=2@4,5" (with ranks), or a TensorFlow DTensor mesh string.
  static Mesh parse(std::string_view text);
  std::string to_string() const;

  const std::vector<std::string>& names() const { return names_; }
  const Shape& sizes() const { return sizes_; }
  const std::vector<int64_t>& ranks() const { return ranks_; }

  // Nothing if the rank is not in the mesh.
  std::optional<Shape> coordinate(int64_t rank) const;
  // The mesh along the dimensions `names` that `rank` is in.
  Mesh submesh(const std::vector<std::string>& names, int64_t rank) const;

  bool operator==(const Mesh&) const = default;

 private:
  std::vector<std::string> names_;
  Shape sizes_;
  std::vector<int64_t> ranks_;
};

// What one mesh dimension does to a tensor.
struct Placement {
  std::optional<int64_t> axis;
  int64_t split_factor = 1;

  static Placement replicate() { return {std::nullopt, 1}; }
  // Cuts `axis` as torch.chunk does, so the last shards may be short or empty.
  static Placement shard(int64_t axis) { return {axis, 1}; }
  // Cuts `axis` into `split_factor` parts, and shards each of those. If later dimensions of the
  // mesh make just that many shards of the axis, they cut it first, as under FSDP.
  static Placement strided_shard(int64_t axis, int64_t split_factor) {
    return {axis, split_factor};
  }

  bool operator==(const Placement&) const = default;
};

// A placement for each dimension of a mesh, applied from first to last.
class TORCHCAIRN_API Layout {
 public:
  Layout(Mesh mesh, std::vector<Placement> placements);

  // Reads "[Shard(0), Replicate] on dp=2,tp=2", or a TensorFlow DTensor layout string.
  static Layout parse(std::string_view text);
  std::string to_string() const;

  const Mesh& mesh() const { return mesh_; }
  const std::vector<Placement>& placements() const { return placements_; }

  // The shape of the shard at a mesh coordinate, and the parts of the whole tensor that it holds.
  Shape local_shape(const Shape& global_shape, const Shape& coordinate) const;
  std::vector<Box> boxes(const Shape& global_shape, const Shape& coordinate) const;

  bool operator==(const Layout&) const = default;

 private:
  Mesh mesh_;
  std::vector<Placement> placements_;
};

}  // namespace torchcairn
