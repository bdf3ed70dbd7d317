// Saved tensors that look like a model's weights, and are not so by themselves.
#pragma once

#include "graph/keys.h"

namespace torchcairn {

// The codes of a quantized weight, and a tensor beside them that says what they stand for.
struct ScaledCodes {
  std::string codes;
  std::string scales;
};

// Libraries name scales in many ways, but all with that word, and keep them in the codes' module.
// `keys` are those of tensors, each with its dtype.
std::vector<ScaledCodes> scaled_codes_among(const std::map<std::string, DType>& keys);

// Throws UnsupportedError if Megatron's own arguments in the graph say that it is one rank's part.
void check_is_no_slice(const Graph& graph, std::string_view path);

}  // namespace torchcairn
