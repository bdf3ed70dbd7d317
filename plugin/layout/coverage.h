#pragma once

#include <span>

#include "torchcairn/layout.h"

namespace torchcairn {

struct CoverageFault {
  enum class Kind : uint8_t { kGap, kOverlap, kTooIrregular };

  Kind kind;
  Box where;
  // For an overlap, the positions of two boxes that both hold `where`.
  size_t first = 0;
  size_t second = 0;

  std::string to_string() const;
};

// Checks that `boxes`, which lie within `region`, hold each of its elements exactly once. Takes
// n log n steps for boxes on a grid, and gives up on an arrangement that would take far more.
std::optional<CoverageFault> check_coverage(const Box& region, std::span<const Box* const> boxes);

}  // namespace torchcairn
