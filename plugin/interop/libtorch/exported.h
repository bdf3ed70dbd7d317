// The weights in a .pt2 archive: the state dict of each exported program.
#pragma once

#include "interop/libtorch/archive.h"
#include "interop/libtorch/contents.h"

namespace torchcairn::libtorch {

Contents read_exported(Archive& archive);

}  // namespace torchcairn::libtorch
