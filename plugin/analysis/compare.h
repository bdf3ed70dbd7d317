// Comparing the elements of saved tensors, however they were sharded.
#pragma once

#include "restore/source.h"

namespace torchcairn {

struct Tolerance {
  double absolute = 0;
  double relative = 0;

  bool is_exact() const { return absolute == 0 && relative == 0; }
};

struct Difference {
  uint64_t count = 0;  // Of elements. Without a tolerance, other bits are enough.
  double largest = 0;  // NaN if one side has a NaN where the other has none.
  int64_t at = 0;      // The first element that differs by `largest`, in row-major order.

  // `later` is about elements that follow these.
  void add(const Difference& later);
};

struct TensorPair {
  TensorId first = kNoId;
  TensorId second = kNoId;
  std::string_view key{};
  Difference difference{};
};

// Whether the shapes are the same, and elements of the one dtype can be set against the other's.
bool are_comparable(const TensorSpec& first, const TensorSpec& second);

// Of `count` elements that lie in memory.
Difference compare_elements(DType first_dtype, const std::byte* first, DType second_dtype,
                            const std::byte* second, size_t count, const Tolerance& tolerance);

// Nothing unless both are numbers, or lists that are alike apart from their numbers.
std::optional<Difference> compare_values(const Value& a, const Value& b,
                                         const Tolerance& tolerance);

// Fills in the differences of comparable tensors, within the memory budget.
void compare_tensors(Source& first, Source& second, std::span<TensorPair> pairs,
                     const Tolerance& tolerance, const IoOptions& options);

}  // namespace torchcairn
