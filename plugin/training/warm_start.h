// Starting one run from another's weights.
#pragma once

#include "checkpoint/restore.h"
#include "torchcairn/manager_options.h"

namespace torchcairn {

// Restores the weights for inference, or those under the one key in `select`, into a model. What
// does not fit is skipped and logged, unless that is everything: then it throws MismatchError.
// `rename` applies to keys within the model.
Restored warm_start(const SourceOpener& open, const std::function<const LiveState&()>& describe,
                    RestoreRequest request);

RunProgress read_progress(Source& source);

}  // namespace torchcairn
