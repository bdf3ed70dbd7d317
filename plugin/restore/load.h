// Reading a checkpoint without live state. Each function opens it again if it is replaced
// meanwhile.
#pragma once

#include "restore/restore.h"

namespace torchcairn {

struct Loaded {
  Graph graph;
  std::vector<std::shared_ptr<Array>> arrays;  // By tensor id; null for one that is not selected.
};

Loaded load_state(const SourceOpener& open, const KeyChoice& keys, const IoOptions& options,
                  const ArrayFactory& make_array);

// The weights for inference alone, as a flat state dict.
Loaded load_inference_state(const SourceOpener& open, const LoadOptions& options,
                            const ArrayFactory& make_array);

// The key of the weights for inference, as far as the checkpoint records one. An average that was
// never updated holds the initial weights, so the next best key takes its place, if there is one.
// Nothing too if damage hides whether it was.
std::optional<std::string> recorded_weights_key(Source& source);

// The one key in `select`, or else the recorded key of the weights for inference, or a guess. Only
// `select` gives an average that was never updated. Throws NotFoundError if there is none.
std::string weights_key(Source& source, const std::vector<std::string>& select);

// What lies beside weights that are at the top of the state, as torchtitan has them.
std::vector<std::string> beside_weights(const Graph& graph, const std::string& key);

// Narrows a restore into `model` to the weights under weights_key().
void choose_weights(Source& source, const LiveState& model, RestoreRequest& request);

// The tensors with exactly these keys, in this order.
std::vector<std::shared_ptr<Array>> load_arrays(const SourceOpener& open,
                                                const std::vector<std::string>& keys,
                                                const IoOptions& options,
                                                const ArrayFactory& make_array);

// The part of the tensor `key` that `layout` gives to `rank`.
std::shared_ptr<Array> load_array_shard(const SourceOpener& open, const std::string& key,
                                        const Layout& layout, int64_t rank,
                                        const ArrayFactory& make_array);

// A new array of `shape`, filled with blocks of one tensor. Throws InvalidArgumentError for a block
// that does not lie within both.
std::shared_ptr<Array> load_blocks(Source& source, ReadRequest request, const Shape& shape,
                                   const IoOptions& options, const ArrayFactory& make_array);

// Reads no tensor data but the counter of an average.
CheckpointInfo inspect_checkpoint(const SourceOpener& open);

void verify_checkpoint(const SourceOpener& open, const IoOptions& options);

Asset load_asset(const SourceOpener& open, const std::string& name);

}  // namespace torchcairn
