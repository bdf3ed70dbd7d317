// A save first waits for the earlier background saves of its thread, and for those of the process
// with its rank number. It fails with such a save's error if nobody has heard of that yet. Saves
// with other rank numbers from other threads go side by side, because ranks can be threads.
#pragma once

#include "save/background.h"
#include "save/save_request.h"

namespace torchcairn {

// Returns when the checkpoint is durable.
void save_now(SaveRequest request);

// Returns when the state has been copied; with `overlap`, all of it but the steady tensors.
std::shared_ptr<BackgroundSave> save_in_background(SaveRequest request);

}  // namespace torchcairn
