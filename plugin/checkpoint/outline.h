// A live state has an outline, on which the plan of its save depends, and contents, on which it
// does not: the bytes of its tensors, and its plain values.
#pragma once

#include "checkpoint/save_request.h"

namespace torchcairn {

bool is_plain_value(const Node& node);

// In the order of their nodes.
Value::List plain_values_of(const LiveState& state);

// A hash of the outline, and of the options that shape a plan.
std::string outline_of(const LiveState& state, const SaveRequest& request, int world_size);

}  // namespace torchcairn
