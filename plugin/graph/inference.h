// Guesses which key holds the weights for inference.
#pragma once

#include "graph/keys.h"

namespace torchcairn {

// An averaged model's, or else the only model's.
std::optional<std::string> default_inference_key(const Graph& graph,
                                                 const std::vector<KeyEntry>& entries);

}  // namespace torchcairn
