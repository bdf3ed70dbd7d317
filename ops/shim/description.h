// Graphs as the Python package writes and reads them; its _graph.py is the other half.
//
// A node is a row: [kind, traits, type name, value, edge names, children]. A child from 0 up is a
// row, and a negative one is ~n for the nth tensor. A row that is a tensor has n as its value.
#pragma once

#include "adapters/tensors.h"

namespace torchcairn::shim {

struct Described {
  LiveState state;
  std::vector<int64_t>
      positions;  // For each of the state's tensors, the first argument that is it.
};

// Rows keep their numbers as node ids.
Described from_description(const Value& description, const std::vector<at::Tensor>& tensors);

// A row for every node. That of a plain tensor is only its id.
Value to_rows(const Graph& graph);

}  // namespace torchcairn::shim
