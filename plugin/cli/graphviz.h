#pragma once

#include <optional>

#include "graph/graph.h"

namespace torchcairn::cli {

// The object graph in the DOT language, down to `depth` edges from the root. Tied tensors are one
// box, and a dashed edge leads from an optimizer's slots to their parameter.
std::string graphviz_text(const Graph& graph, std::optional<size_t> depth);

}  // namespace torchcairn::cli
