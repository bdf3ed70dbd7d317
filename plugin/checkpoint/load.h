// Reading a checkpoint without live state. Each function opens it again if it is replaced
// meanwhile.
#pragma once

#include "checkpoint/restore.h"

namespace torchcairn {

struct Loaded {
  Graph graph;
  std::vector<std::shared_ptr<Array>> arrays;  // By tensor id; null for one that is not selected.
};

Loaded load_state(const SourceOpener& open, const LoadOptions& options,
                  const ArrayFactory& make_array);

// The weights for inference alone, as a flat state dict.
Loaded load_inference_state(const SourceOpener& open, const LoadOptions& options,
                            const ArrayFactory& make_array);

// The recorded key of the weights for inference, or a guess. Throws NotFoundError if there is none.
std::string inference_key(Source& source);

// The tensors with exactly these keys, in this order.
std::vector<std::shared_ptr<Array>> load_arrays(const SourceOpener& open,
                                                const std::vector<std::string>& keys,
                                                const IoOptions& options,
                                                const ArrayFactory& make_array);

// Reads no tensor data.
CheckpointInfo inspect_checkpoint(const SourceOpener& open);

void verify_checkpoint(const SourceOpener& open, const IoOptions& options);

Asset load_asset(const SourceOpener& open, const std::string& name);

}  // namespace torchcairn
