#pragma once

#include "storage/location.h"

namespace torchcairn {

// The bytes of all files below these entries of a directory. One with several names counts once,
// and symbolic links are not followed.
uint64_t space_taken(const Location& directory, std::span<const std::string> names);

}  // namespace torchcairn
