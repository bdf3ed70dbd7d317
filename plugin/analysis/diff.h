// What differs between two checkpoints of any formats.
#pragma once

#include "analysis/compare.h"
#include "graph/choice.h"

namespace torchcairn {

enum class Change : uint8_t { kAdded, kRemoved, kChanged };
// "added", "removed" or "changed".
std::string_view change_name(Change change);

// A key's tensor or value on both sides. Containers do not count, so a module equals its state
// dict.
struct Comparison {
  struct Side {
    const Vertex* vertex = nullptr;    // Null if this side lacks the key.
    const TensorSpec* spec = nullptr;  // Null for a value.
  };

  Side a;
  Side b;
  std::optional<Difference> difference;  // If both hold numbers that can be compared.

  Change change() const;
  bool has_distance() const;
  // Of the element that differs most.
  Shape index() const;
};

// Points into the graphs of the two sources.
struct Diff {
  using Keys = std::map<std::string, Comparison>;

  Keys keys;  // Only the keys that differ.
  std::map<std::string, Change> assets;
  size_t same_count = 0;

  bool is_empty() const { return keys.empty() && assets.empty(); }
  // The key with the largest difference, or null. Only tensors count, or a step would always win.
  const Keys::value_type* largest() const;
};

// Compares within the memory budget. `keys` names them as `a` has them, and with `select` assets
// are not compared.
Diff diff_sources(Source& a, Source& b, const KeyChoice& keys, const Tolerance& tolerance,
                  const IoOptions& options);

// Whether both are sound safetensors files, with the same tensors.
bool hold_same_tensors(const Location& a, const Location& b);

}  // namespace torchcairn
