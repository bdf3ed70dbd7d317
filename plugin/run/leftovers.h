#pragma once

#include "run/history.h"

namespace torchcairn {

// For a run's one writer: removes what crashed saves and deletions have left. It spares `own_save`,
// and what may be a copy that is still arriving.
void remove_leftovers(const Location& directory, const History& history,
                      const std::string& own_save);

}  // namespace torchcairn
