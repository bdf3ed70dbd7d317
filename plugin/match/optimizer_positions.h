// Slots follow their parameter and options their group, but other state may go by position. Each
// check reports what a new order would put in the wrong place, and has that left alone.
#pragma once

#include <span>

#include "match/optimizer_pairs.h"

namespace torchcairn {

// Live entries, each with its saved one or kNoId.
using EntryPairs = std::span<const std::pair<EntryId, EntryId>>;

// Whether the optimizer can be restored in its live order.
bool check_own_positions(const OptimizerPairs& pairs, Matching& matching);

// Nothing says which `objects` are schedulers, so any that has an item for each group counts.
void check_positions_of_schedulers(const OptimizerPairs& pairs, EntryPairs objects,
                                   Matching& matching);

}  // namespace torchcairn
