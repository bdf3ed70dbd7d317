// Starting one run from another's weights.
#pragma once

#include "restore/restore.h"
#include "torchcairn/manager_options.h"

namespace torchcairn {

// Restores the weights for inference, or those under the one key in `select`, into a model, in its
// own floating-point types. What does not fit is skipped and logged. If that is most of their
// bytes, or the scales of quantized weights, it throws MismatchError and changes nothing. `rename`
// applies to keys within the model. It leaves `request` as that of the restore that it has made.
Restored warm_start(const SourceOpener& open, const std::function<const LiveState&()>& describe,
                    RestoreRequest& request);

RunProgress read_progress(Source& source);

}  // namespace torchcairn
