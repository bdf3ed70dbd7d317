// From one array to another, on whatever devices they are.
#pragma once

#include "engine/scratch.h"
#include "layout/sharding.h"

namespace torchcairn {

struct ArrayCopy {
  const Array* from = nullptr;
  Array* to = nullptr;
  Block block{};  // The box lies in `from`, and the local origin in `to`.
};

// Converts dtypes that differ. It cannot be cancelled, so it never stops half way by choice.
void copy_arrays(std::span<const ArrayCopy> copies, const IoOptions& options);

}  // namespace torchcairn
