#pragma once

#include <optional>

#include "graph/graph.h"

namespace torchcairn::cli {

// A line for each segment of the graph's keys, so that flat and nested state look alike.
//
// Unless `all` is set, numbered siblings of the same structure share their lines, long lists of
// siblings are cut, and without a `depth` the tree goes as deep as fits a few screens.
std::string tree_text(const Graph& graph, std::optional<size_t> depth, bool all);

// "float32[4, 6]", with the stored dtype if that is another.
std::string tensor_text(const TensorSpec& spec);

// The last part of a container's type name, or else its kind.
std::string container_text(const Vertex& vertex);

}  // namespace torchcairn::cli
