#pragma once

#include "match/optimizer_positions.h"

namespace torchcairn {

// Gives the live optimizer its options and slots, arranged as it has them, or else nothing.
// `objects` are those that are yet to be restored whole, among which are the schedulers.
void match_optimizer(Matching& matching, EntryId live, EntryId saved,
                     const std::vector<LiveParameter>& parameters, EntryPairs objects);

}  // namespace torchcairn
