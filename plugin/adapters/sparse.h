// Sparse tensors, which are stored as their indices and values, as Python stores them.
#pragma once

#include <ATen/core/Tensor.h>

#include "graph/graph.h"
#include "torchcairn/traits.h"

namespace torchcairn {

constexpr std::string_view kSparseType = "sparse tensor";

bool is_sparse(const at::Tensor& tensor);

// Without its children.
Vertex sparse_vertex(const at::Tensor& tensor);
State::Items sparse_parts(const at::Tensor& tensor);
// Undefined if a selection has left out some of the parts.
at::Tensor assemble_sparse(const Vertex& vertex, const std::vector<State>& parts);

// `live` stays the same object, so that its module still has it.
detail::Assignment overwrite_sparse(const at::Tensor& live, const State& saved);

}  // namespace torchcairn
