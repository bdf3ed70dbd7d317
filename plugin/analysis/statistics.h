#pragma once

#include <limits>

#include "restore/source.h"

namespace torchcairn {

// Of a tensor's numbers. A complex element counts as two.
struct Statistics {
  // The range and the norm are of the finite numbers. Without any, the range is empty.
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  double norm = 0;
  uint64_t nans = 0;
  uint64_t infinities = 0;

  bool has_range() const { return min <= max; }
  bool is_finite() const { return nans == 0 && infinities == 0; }
  void add(const Statistics& other);
};

// For each tensor that `part` of the source's graph reaches, unless its elements are only bits. It
// reads them within the memory budget.
std::map<TensorId, Statistics> measure_tensors(Source& source, const Graph& part,
                                               const IoOptions& options);

}  // namespace torchcairn
