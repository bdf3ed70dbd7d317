// A live state has an outline, on which the plan of its save depends, and contents, on which it
// does not: the bytes of its tensors, and its plain values.
#pragma once

#include "checkpoint/live_state.h"
#include "torchcairn/options.h"

namespace torchcairn {

bool is_plain_value(const Node& node);

// A hash of the outline, and of the options that shape a plan.
std::string outline_of(const LiveState& state, const SaveOptions& options, int world_size);

}  // namespace torchcairn
