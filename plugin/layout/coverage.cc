#include "layout/coverage.h"

#include <algorithm>

#include "base/text.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

// Sweeps along one axis. Between two box edges the set of boxes is constant, and those must cover
// the remaining axes.
class Sweep {
 public:
  Sweep(const Box& region, std::span<const Box* const> boxes)
      : region_(region),
        cell_(region),
        boxes_(boxes),
        steps_left_(10'000'000 + 256 * boxes.size()) {}

  std::optional<CoverageFault> check(std::vector<size_t> members, size_t axis) {
    using Kind = CoverageFault::Kind;
    if (members.empty()) return CoverageFault{Kind::kGap, cell_};
    if (axis == region_.shape.size()) {
      if (members.size() == 1) return std::nullopt;
      return CoverageFault{Kind::kOverlap, cell_, members[0], members[1]};
    }
    const auto start = [&](size_t box) { return boxes_[box]->origin[axis]; };
    const auto stop = [&](size_t box) { return start(box) + boxes_[box]->shape[axis]; };
    std::ranges::sort(members, {}, start);

    const int64_t end = region_.origin[axis] + region_.shape[axis];
    std::vector<size_t> active;
    auto next = members.begin();
    for (int64_t at = region_.origin[axis]; at < end;) {
      std::erase_if(active, [&](size_t box) { return stop(box) <= at; });
      while (next != members.end() && start(*next) <= at) active.push_back(*next++);
      if (active.size() > steps_left_) return CoverageFault{Kind::kTooIrregular, region_};
      steps_left_ -= active.size();

      int64_t edge = next == members.end() ? end : start(*next);
      for (const size_t box : active) edge = std::min(edge, stop(box));
      cell_.origin[axis] = at;
      cell_.shape[axis] = edge - at;
      if (auto fault = check(active, axis + 1)) return fault;
      at = edge;
    }
    cell_.origin[axis] = region_.origin[axis];
    cell_.shape[axis] = region_.shape[axis];
    return std::nullopt;
  }

 private:
  const Box& region_;
  Box cell_;
  std::span<const Box* const> boxes_;
  size_t steps_left_;
};

}  // namespace

std::string CoverageFault::to_string() const {
  if (kind == Kind::kTooIrregular) return "the shards are too irregular to check";
  return formatted("{}{}", kind == Kind::kGap ? "no shard holds " : "two shards hold ",
                   box_text(where));
}

std::optional<CoverageFault> check_coverage(const Box& region, std::span<const Box* const> boxes) {
  if (volume(region.shape) == 0 || (boxes.size() == 1 && *boxes[0] == region)) return std::nullopt;
  std::vector<size_t> members;
  for (size_t i = 0; i < boxes.size(); ++i) {
    if (volume(boxes[i]->shape) > 0) members.push_back(i);
  }
  return Sweep(region, boxes).check(std::move(members), 0);
}

}  // namespace torchcairn
