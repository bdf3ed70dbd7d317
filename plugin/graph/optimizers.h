// An optimizer is stored as PyTorch's state dict with keys in place of parameter numbers:
//
//   param_groups: [{lr: 0.1, ..., params: ["model.weight", ...]}, ...]
//   state:        {"model.weight": {exp_avg: ..., step: ...}, ...}
//
// A parameter that the rest of the state does not reach keeps its position as its name. The node's
// value lists the options that the optimizer declares.
#pragma once

#include <map>

#include "graph/graph.h"

namespace torchcairn {

struct LiveParameter {
  TensorId tensor = kNoId;
  size_t group = 0;
  Value name;  // Its key, or its position.
};

using OptimizerParameters = std::map<NodeId, std::vector<LiveParameter>>;

// Adapters describe an optimizer with its parameters themselves under `params`, and `state` keyed
// by position. This turns each into the stored form, and returns its parameters in order.
OptimizerParameters name_parameters(Graph& graph);

// A parameter's name as a segment of a key.
std::string parameter_segment(const Value& name);

}  // namespace torchcairn
