#pragma once

#include "serving/follower_core.h"

namespace torchcairn {

// Readies a follower's two copies of a model. Throws as FollowerCore::check_copies() does.
void prepare_copies(const FollowerCore& follower, const LiveState& one, const LiveState& other);

}  // namespace torchcairn
