// Streams a checkpoint of any format into another.
#pragma once

#include "checkpoint/restore.h"
#include "interop/omissions.h"
#include "interop/open.h"

namespace torchcairn {

struct ConvertOptions {
  Format to = Format::kTorchcairn;
  // Keys to keep, with all below them. For safetensors, a lone one is taken off the names.
  std::vector<std::string> select{};
  // A floating-point type for all floating-point tensors but scalars.
  std::optional<DType> dtype{};
  // For a safetensors directory and TensorFlow: the tensor bytes that one file may hold.
  uint64_t shard_size = 5'000'000'000;
  // Makes the host arrays that convert dtypes. Without it, a needed cast is an UnsupportedError.
  ArrayFactory make_array{};
  IoOptions io{};
  // Hears how many bytes `io.progress` will add up to, before any is written.
  std::function<void(uint64_t)> on_start{};
};

struct ConvertReport {
  uint64_t tensor_count = 0;
  uint64_t tensor_bytes = 0;
  // What the destination does not hold. The caller tells the user.
  Omissions left_out{};
  // For safetensors: the names that were not written, with the name that has their data.
  std::map<std::string, std::string> tied{};
};

// Throws AlreadyExistsError rather than replace anything, and UnsupportedError for a target that
// needs Python. The result is durable on return; after a failure there is none.
ConvertReport convert(Source& source, const std::string& destination,
                      const ConvertOptions& options);

}  // namespace torchcairn
