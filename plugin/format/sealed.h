// A small file beside a run's checkpoints: the hash of a Value's bytes, and then those bytes.
#pragma once

#include <string>
#include <string_view>

#include "torchcairn/value.h"

namespace torchcairn {

std::string seal(const Value& value);
// Throws CorruptionError if the bytes are damaged or cut short.
Value unseal(std::string_view bytes);

}  // namespace torchcairn
