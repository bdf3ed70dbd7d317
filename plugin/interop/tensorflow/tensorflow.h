// TensorFlow checkpoints: <prefix>.index and <prefix>.data-00000-of-00001.
#pragma once

#include "interop/convert/writer.h"

namespace torchcairn {

std::shared_ptr<Source> open_tensorflow(const Location& index);

// Writes an object-based checkpoint at a prefix, with an object for each segment of a key.
std::unique_ptr<FormatWriter> tensorflow_writer(Conversion& conversion);

}  // namespace torchcairn
