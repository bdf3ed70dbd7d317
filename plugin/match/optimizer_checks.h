// Whether saved options and slots can serve the live optimizer. Each check enters its objections
// in the ledger.
#pragma once

#include "match/optimizer_pairs.h"

namespace torchcairn {

// Whether the groups and their options fit.
bool check_groups(const OptimizerPairs& pairs, Ledger& ledger);

// For each live parameter, whether its saved slots are of another shape.
std::vector<bool> find_misfit_slots(const OptimizerPairs& pairs, Ledger& ledger);

}  // namespace torchcairn
