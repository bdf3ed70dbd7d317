#pragma once

#include "checkpoint/background.h"
#include "private/classes.h"

namespace torchcairn::ops {

// A save in the background, as a _Save. None for null.
c10::IValue to_handle(std::shared_ptr<BackgroundSave> save);

}  // namespace torchcairn::ops
