#pragma once

#include "format/summary.h"
#include "torchcairn/dtype.h"
#include "torchcairn/file_system.h"

namespace torchcairn {

// Whether the key ends as those of a layer's weights and statistics do. In a state dict, nothing
// else tells them.
bool is_named_like_weights(std::string_view key);

// Adds the NaNs and infinities among whole elements of `dtype` to `found`, but for its key. It
// finds none in integers, nor in the 8-bit types whose NaN is a lone pattern.
void count_non_finite(Bytes elements, DType dtype, NonFinite& found);

}  // namespace torchcairn
