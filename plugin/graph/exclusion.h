// Leaves keys out of a live graph.
#pragma once

#include "graph/keys.h"

namespace torchcairn {

// Cuts the edges that lead to excluded keys. What also has another key stays under that one.
void cut_excluded(Graph& graph, const std::vector<std::string>& exclude);

// Logs a warning, once for each, about the exclusions that none of `keys` is under.
void warn_of_idle_exclusions(const std::vector<std::string>& exclude,
                             std::initializer_list<const std::vector<KeyEntry>*> keys);

}  // namespace torchcairn
