// An optimizer is stored as PyTorch's state dict with keys in place of parameter numbers:
//
//   param_groups: [{lr: 0.1, ..., params: ["model.weight", ...]}, ...]
//   state:        {"model.weight": {exp_avg: ..., step: ...}, ...}
//
// A parameter without a key has its position as its name. The vertex's value lists the options that
// the optimizer declares.
#pragma once

#include <map>

#include "graph/keys.h"

namespace torchcairn {

struct LiveParameter {
  TensorId tensor = kNoId;  // For a composite, one with its shape, dtype, device and sharding.
  size_t group = 0;
  Value name;  // The parameter's key, or else its position.
  VertexId vertex = kNoId;
  bool is_repeat = false;  // The optimizer lists it earlier too, and has its slots there.
};

using OptimizerParameters = std::map<VertexId, std::vector<LiveParameter>>;

// Adapters describe an optimizer with its parameters themselves under `params`, and `state` keyed
// by position. A composite parameter is the tuple (an ordinary tensor like it, the composite). This
// turns each optimizer and each keyed dict into the stored form, and returns the parameters.
//
// A parameter takes the first key of its memory. The value of `params` may list the keys under
// which modules hold the parameters, or None. Those count for one whose module saves a copy or
// nothing of it, and for several on one memory.
//
// The slots of a parameter whose vertex is `independent` are another rank's. Those that are
// `optional` are another way to see the rest, for a checkpoint that has as many by position.
OptimizerParameters name_parameters(Graph& graph);

// The parameters by their places, such as "opt.param_groups.0.params.3".
std::map<std::string, const LiveParameter*> parameters_by_place(
    const OptimizerParameters& parameters, const std::vector<KeyEntry>& entries);

// Whether an entry of a group lists its parameters, chooses an implementation or labels the group.
// A restore keeps the live one.
bool is_live_option(std::string_view name);

inline bool is_key(const Value& name) { return name.kind() == Value::Kind::kString; }

// A parameter's name as a segment of a key.
std::string parameter_segment(const Value& name);

}  // namespace torchcairn
