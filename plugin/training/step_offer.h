// What the calls of a manager's save() have brought for a step, until that step is saved.
#pragma once

#include "torchcairn/info.h"
#include "torchcairn/options.h"

namespace torchcairn {

struct StepOffer {
  int64_t step = -1;
  Metrics metrics{};
  SaveOptions extras{};  // The metadata and the assets.

  // Calls for one step add up, whether or not the first of them was due.
  StepOffer after(const StepOffer& earlier) &&;
  // After a call that saved nothing, the program is free to delete that call's files.
  StepOffer postponed() &&;
};

}  // namespace torchcairn
