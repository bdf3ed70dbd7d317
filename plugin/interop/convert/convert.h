// Streams a checkpoint of any format into another.
#pragma once

#include "interop/open.h"
#include "restore/restore.h"
#include "storage/privacy.h"
#include "torchcairn/conversion.h"

namespace torchcairn {

struct ConvertRequest {
  Format to = Format::kTorchcairn;
  // For safetensors, a lone key in `select` is taken off the names.
  KeyChoice keys{};
  // Takes the weights for inference, or those under the one key in `select`, and no file that only
  // a trainer needs. Other keys count from there down.
  bool for_inference = false;
  // A floating-point type for all floating-point tensors but scalars.
  std::optional<DType> dtype{};
  // For a safetensors directory and TensorFlow: the tensor bytes that one file may hold.
  uint64_t shard_size = kDefaultShardSize;
  // Makes the host arrays that convert dtypes. Without it, a needed cast is an UnsupportedError.
  ArrayFactory make_array{};
  IoOptions io{};
  Audience audience{};  // The most who may read the result.
};

// Throws AlreadyExistsError rather than replace anything, and UnsupportedError for a target that
// needs Python. The result is durable on return; after a failure there is none.
ConvertReport convert(Source& source, const std::string& destination,
                      const ConvertRequest& options);

}  // namespace torchcairn
