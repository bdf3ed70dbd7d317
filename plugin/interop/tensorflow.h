// TensorFlow checkpoints: <prefix>.index and <prefix>.data-00000-of-00001.
#pragma once

#include "interop/conversion.h"
#include "storage/location.h"

namespace torchcairn {

std::shared_ptr<Source> open_tensorflow(const Location& index);

// Writes an object-based checkpoint, with an object for each segment of a key.
void write_tensorflow(Conversion& conversion, const Location& prefix);

}  // namespace torchcairn
