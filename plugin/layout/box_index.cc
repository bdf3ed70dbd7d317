#include "layout/box_index.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace torchcairn {
namespace {

constexpr size_t kMostBoxesInLeaf = 8;

bool boxes_meet(const Box& a, const Box& b) {
  for (size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (std::max(a.origin[axis], b.origin[axis]) >=
        std::min(a.origin[axis] + a.shape[axis], b.origin[axis] + b.shape[axis])) {
      return false;
    }
  }
  return true;
}

}  // namespace

BoxIndex::BoxIndex(std::vector<const Box*> boxes)
    : boxes_(std::move(boxes)), order_(boxes_.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  build(0, order_);
}

// Halves the members along the axis on which the most of them would fit side by side.
void BoxIndex::build(size_t vertex, std::span<size_t> members) {
  if (members.size() <= kMostBoxesInLeaf) return;
  Box bound = *boxes_[members[0]];
  std::optional<size_t> best_axis;
  double best_fit = 0;
  for (size_t axis = 0; axis < bound.shape.size(); ++axis) {
    int64_t stop = 0;
    double lengths = 1;
    for (const size_t member : members) {
      const Box& box = *boxes_[member];
      bound.origin[axis] = std::min(bound.origin[axis], box.origin[axis]);
      stop = std::max(stop, box.origin[axis] + box.shape[axis]);
      lengths += static_cast<double>(box.shape[axis]);
    }
    bound.shape[axis] = stop - bound.origin[axis];
    if (const double fit = static_cast<double>(bound.shape[axis]) / lengths; fit > best_fit) {
      best_fit = fit;
      best_axis = axis;
    }
  }
  if (vertex >= bounds_.size()) bounds_.resize(vertex + 1);
  bounds_[vertex] = std::move(bound);
  const size_t half = members.size() / 2;
  if (best_axis) {
    std::ranges::nth_element(
        members, members.begin() + static_cast<ptrdiff_t>(half), {},
        [&, axis = *best_axis](size_t it) { return boxes_[it]->origin[axis]; });
  }
  build(2 * vertex + 1, members.first(half));
  build(2 * vertex + 2, members.subspan(half));
}

void BoxIndex::search(size_t vertex, std::span<const size_t> members, const Box& box,
                      std::vector<size_t>& found) const {
  if (members.size() <= kMostBoxesInLeaf) {
    std::ranges::copy_if(members, std::back_inserter(found),
                         [&](size_t member) { return boxes_meet(*boxes_[member], box); });
  } else if (boxes_meet(bounds_[vertex], box)) {
    search(2 * vertex + 1, members.first(members.size() / 2), box, found);
    search(2 * vertex + 2, members.subspan(members.size() / 2), box, found);
  }
}

std::vector<size_t> BoxIndex::meeting(const Box& box) const {
  std::vector<size_t> found;
  search(0, order_, box, found);
  std::ranges::sort(found);
  return found;
}

}  // namespace torchcairn
