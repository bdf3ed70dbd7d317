// Keeps the copy of a run on the same line as its original.
#pragma once

#include "run/history.h"

namespace torchcairn {

// Before `steps` of `original` are copied into `copy`. Throws AlreadyExistsError if that holds
// another run, or has gone its own way. Has it record which steps a rollback has left behind.
void follow_lineage(const History& original, std::span<const Step* const> steps,
                    const Location& copy);

// Whether the original has committed `step` in the place of the copy's `earlier`, or before that.
bool supersedes(const Summary& step, const Summary& earlier);

}  // namespace torchcairn
