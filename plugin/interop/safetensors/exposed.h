#pragma once

#include "format/records.h"
#include "storage/location.h"

namespace torchcairn {

// A library may have saved other weights over the safetensors files that a checkpoint exposes on a
// disk. Nothing then says which the user means, so this throws ConflictError. It goes by both ends
// of each tensor, and reads nothing while a file is a link to its original.
void check_weights_not_replaced(const Location& checkpoint, const std::vector<DataFile>& files);

}  // namespace torchcairn
