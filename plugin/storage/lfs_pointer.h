#pragma once

#include "storage/location.h"

namespace torchcairn {

// Throws FormatError if the open file is only what Git LFS leaves in place of one.
void refuse_lfs_pointer(const Location& location, const ReadableFile& file);

}  // namespace torchcairn
