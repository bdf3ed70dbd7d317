#pragma once

#include "manager/history.h"

namespace torchcairn {

// For a run's one writer: removes what crashed saves and prunes have left. It spares, with a
// warning, what may be a copy of a later step that is still arriving.
void remove_leftovers(const Location& directory, const History& history);

}  // namespace torchcairn
