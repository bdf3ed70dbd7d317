#pragma once

#include "private/classes.h"
#include "save/background.h"

namespace torchcairn::ops {

struct Save : torch::CustomClassHolder {
  explicit Save(std::shared_ptr<BackgroundSave> running) : running(std::move(running)) {}
  std::shared_ptr<BackgroundSave> running;
};

// A save in the background, as a _Save. None for null.
c10::IValue to_handle(std::shared_ptr<BackgroundSave> save);

}  // namespace torchcairn::ops
