#pragma once

#include "private/description.h"

namespace torchcairn::ops {

// A restore whose tensors have been read, as the tuple (a _RestoreOutcome, the results to apply).
c10::IValue to_restoration(Restored restored, const DescribedState& live, RestoreRequest request);

}  // namespace torchcairn::ops
