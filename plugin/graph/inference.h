// Guesses which key holds the weights for inference.
#pragma once

#include "graph/keys.h"

namespace torchcairn {

// An averaged model's, or else the only model's. It is none of the keys in `passed_over`.
std::optional<std::string> default_inference_key(const Graph& graph,
                                                 const std::vector<KeyEntry>& entries,
                                                 const std::vector<std::string>& passed_over = {});

// The tensor that counts the updates of the weights under `key`, if they are an AveragedModel's.
// Otherwise null.
const KeyEntry* update_counter_of(const Graph& graph, const std::vector<KeyEntry>& entries,
                                  std::string_view key);

}  // namespace torchcairn
