// The state in a TorchScript archive: a scripted module's, or what torch::save was given.
#pragma once

#include "interop/archives/archive.h"
#include "interop/archives/contents.h"

namespace torchcairn::archives {

void read_script(Contents& contents, Archive& archive);

}  // namespace torchcairn::archives
