#pragma once

#include "checkpoint/live_state.h"

namespace torchcairn {

// Readies a follower's two copies of a model. Throws InvalidArgumentError if they share a tensor.
void prepare_copies(const LiveState& one, const LiveState& other);

}  // namespace torchcairn
