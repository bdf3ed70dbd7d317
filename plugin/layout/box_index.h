#pragma once

#include <span>

#include "torchcairn/layout.h"

namespace torchcairn {

// Finds the boxes that meet another without trying each. The boxes must outlive it.
class BoxIndex {
 public:
  explicit BoxIndex(std::vector<const Box*> boxes);

  // Of things that have a `box`.
  static BoxIndex of(const auto& things) {
    std::vector<const Box*> boxes;
    boxes.reserve(things.size());
    for (const auto& thing : things) boxes.push_back(&thing.box);
    return BoxIndex(std::move(boxes));
  }

  // The positions of those that share an element with `box`, in ascending order.
  std::vector<size_t> meeting(const Box& box) const;

 private:
  void build(size_t vertex, std::span<size_t> members);
  void search(size_t vertex, std::span<const size_t> members, const Box& box,
              std::vector<size_t>& found) const;

  std::vector<const Box*> boxes_;
  // A binary tree. Each vertex has a stretch of `order_`, and its children, 2n + 1 and 2n + 2, a
  // half of that each. `bounds_` has the smallest box around the boxes of each vertex but the
  // leaves.
  std::vector<size_t> order_;
  std::vector<Box> bounds_;
};

}  // namespace torchcairn
