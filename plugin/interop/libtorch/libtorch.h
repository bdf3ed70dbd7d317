// LibTorch's archives: what torch::save, torch.jit.save and torch.export.save write. None of their
// code is compiled or run.
#pragma once

#include "checkpoint/source.h"

namespace torchcairn {

std::shared_ptr<Source> open_libtorch(const Location& file);

}  // namespace torchcairn
