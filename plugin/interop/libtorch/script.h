// The state in a TorchScript archive: a scripted module's, or what torch::save was given.
#pragma once

#include "interop/libtorch/archive.h"
#include "interop/libtorch/contents.h"

namespace torchcairn::libtorch {

Contents read_script(Archive& archive);

}  // namespace torchcairn::libtorch
