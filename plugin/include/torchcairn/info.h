// What a checkpoint says about itself. Plain values.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "torchcairn/dtype.h"
#include "torchcairn/layout.h"
#include "torchcairn/value.h"

namespace torchcairn {

using Metrics = std::map<std::string, double>;

// A point inside an epoch.
struct Recovery {
  int64_t epoch = 0;
  int64_t batch = 0;

  auto operator<=>(const Recovery&) const = default;
};

struct TensorInfo {
  DType dtype = DType::kUInt8;
  DType stored_dtype = DType::kUInt8;
  Shape shape;
  std::string layout;                  // As it was saved, for Layout::parse(); or empty.
  std::optional<std::string> tied_to;  // The key that it shares its data with.
};

struct CheckpointInfo {
  std::map<std::string, TensorInfo> tensors{};
  std::map<std::string, Value> values{};
  std::map<std::string, uint64_t> assets{};  // Sizes by name.
  Value metadata{};
  double time = 0;  // Seconds since 1970.
  uint64_t tensor_bytes = 0;
  int world_size = 1;
  std::string producer{};
  std::optional<std::string> inference{};  // The key of the weights to use for inference.

  // A manager records these.
  std::optional<int64_t> step{};
  Metrics metrics{};
  std::optional<Recovery> recovery{};
  std::optional<int64_t> resumed_from{};

  std::vector<std::string> trimmed{};  // The keys that have been taken out of it.
};

}  // namespace torchcairn
