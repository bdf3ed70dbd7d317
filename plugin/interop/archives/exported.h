// The weights in a .pt2 archive: the state dict of each exported program.
#pragma once

#include "interop/archives/archive.h"
#include "interop/archives/contents.h"

namespace torchcairn::archives {

void read_exported(Contents& contents, Archive& archive);

}  // namespace torchcairn::archives
