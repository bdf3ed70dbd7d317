#include <algorithm>
#include <numeric>
#include <set>

#include "base/limits.h"
#include "base/text.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

template <typename T>
bool all_differ(const std::vector<T>& items) {
  return std::set<T>(items.begin(), items.end()).size() == items.size();
}

// The string form must read back.
bool is_dimension_name(const std::string& name) {
  return !name.empty() && name.find_first_of("=,@|") == std::string::npos && name.front() != ' ' &&
         name.back() != ' ' && printable(name) == name;
}

}  // namespace

Mesh::Mesh(std::vector<std::string> names, Shape sizes, std::vector<int64_t> ranks)
    : names_(std::move(names)), sizes_(std::move(sizes)), ranks_(std::move(ranks)) {
  if (names_.size() != sizes_.size() || !all_differ(names_) ||
      !std::ranges::all_of(names_, is_dimension_name)) {
    throw InvalidArgumentError(
        formatted("a mesh of shape {} needs a name of its own for each dimension, without any of "
                  "=,@| but got {}",
                  shape_text(sizes_), quote(join(names_, ", "))));
  }
  if (!is_valid_shape(sizes_) || volume(sizes_) == 0 || volume(sizes_) > kMaxMeshSize) {
    throw InvalidArgumentError(
        formatted("a mesh holds from 1 to {} ranks, so it cannot have the shape {}", kMaxMeshSize,
                  shape_text(sizes_)));
  }
  if (ranks_.empty()) {
    ranks_.resize(volume(sizes_));
    std::iota(ranks_.begin(), ranks_.end(), 0);
  } else if (std::ssize(ranks_) != volume(sizes_) || !all_differ(ranks_) ||
             std::ranges::min(ranks_) < 0) {
    throw InvalidArgumentError(
        formatted("a mesh of shape {} needs {} different ranks, none of them negative",
                  shape_text(sizes_), volume(sizes_)));
  }
}

std::optional<Shape> Mesh::coordinate(int64_t rank) const {
  const auto found = std::ranges::find(ranks_, rank);
  if (found == ranks_.end()) return std::nullopt;
  Shape coordinate(sizes_.size());
  int64_t position = found - ranks_.begin();
  for (size_t dimension = sizes_.size(); dimension-- > 0; position /= sizes_[dimension]) {
    coordinate[dimension] = position % sizes_[dimension];
  }
  return coordinate;
}

Mesh Mesh::submesh(const std::vector<std::string>& names, int64_t rank) const {
  const std::optional<Shape> own = coordinate(rank);
  if (!own)
    throw InvalidArgumentError(formatted("rank {} is not in the mesh {}", rank, to_string()));
  const Shape strides = dense_strides(sizes_);
  Shape sizes;
  std::vector<int64_t> positions = {offset_of(*own, strides)};
  for (const std::string& name : names) {
    const auto found = std::ranges::find(names_, name);
    if (found == names_.end() || std::ranges::count(names, name) > 1) {
      throw InvalidArgumentError(
          formatted("{} is repeated or not in the mesh {}", quote(name), to_string()));
    }
    const size_t dimension = found - names_.begin();
    sizes.push_back(sizes_[dimension]);
    std::vector<int64_t> spread;
    for (const int64_t position : positions) {
      for (int64_t i = 0; i < sizes_[dimension]; ++i) {
        spread.push_back(position + (i - (*own)[dimension]) * strides[dimension]);
      }
    }
    positions = std::move(spread);
  }
  for (int64_t& position : positions) position = ranks_[position];
  return {names, sizes, positions};
}

Layout::Layout(Mesh mesh, std::vector<Placement> placements)
    : mesh_(std::move(mesh)), placements_(std::move(placements)) {
  if (placements_.size() != mesh_.sizes().size()) {
    throw InvalidArgumentError(
        formatted("the mesh {} needs {} placements, one for each dimension, but got {}",
                  mesh_.to_string(), mesh_.sizes().size(), placements_.size()));
  }
  for (Placement& placement : placements_) {
    if (!placement.axis) placement.split_factor = 1;
    if (placement.axis.value_or(0) < 0 || placement.split_factor < 1 ||
        placement.split_factor > kMaxMeshSize) {
      throw InvalidArgumentError("a shard needs an axis from 0 up and a split factor from 1 up");
    }
  }
}

}  // namespace torchcairn
