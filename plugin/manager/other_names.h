#pragma once

#include "storage/location.h"

namespace torchcairn {

// For a run without steps: warns of checkpoints in its directory that have other names or another
// format, so that it does not start afresh beside them unnoticed. Says whether it did.
bool warn_of_other_checkpoints(const Location& directory);

}  // namespace torchcairn
