// Streams a checkpoint of any format, or a run's step, into a new one.
#pragma once

#include "torchcairn/options.h"

namespace torchcairn {

constexpr uint64_t kDefaultShardSize = 5'000'000'000;

struct ConvertOptions {
  std::string step = "latest";  // Of a run. Or "best", or a number.
  // As for a restore. For safetensors, a lone key in `select` is taken off the names.
  std::vector<std::string> select{};
  std::map<std::string, std::string> rename{};
  std::vector<std::string> exclude{};
  std::optional<DType> dtype{};  // For all floating-point tensors but scalars.
  // For a safetensors directory and TensorFlow: the tensor bytes that one file may hold.
  uint64_t shard_size = kDefaultShardSize;
  std::optional<int64_t> ranks{};  // How many have written slices of safetensors files.
  IoOptions io{};
  KeyTest select_if{};
  KeyTest exclude_if{};
  KeyRenamer rename_with{};
};

struct ConvertReport {
  uint64_t tensor_count = 0;
  uint64_t tensor_bytes = 0;
  // What the destination does not hold, and why.
  std::map<std::string, std::string> left_out{};
  // For safetensors: the names that were not written, with the name that has their data.
  std::map<std::string, std::string> tied{};
};

// `to` is "torchcairn", "safetensors" or "tf". The result is durable on return, and replaces
// nothing. What it lacks of the source is in the report, and in a warning.
TORCHCAIRN_API ConvertReport convert(const std::string& source, const std::string& destination,
                                     const std::string& to = "torchcairn",
                                     const ConvertOptions& options = {});

// Python's export(): writes the weights for inference as safetensors, with their configuration and
// tokenizer. A key in `select` names other weights. All other keys count from the weights down.
TORCHCAIRN_API ConvertReport export_weights(const std::string& source,
                                            const std::string& destination,
                                            const ConvertOptions& options = {});

}  // namespace torchcairn
