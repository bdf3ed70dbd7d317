// Gives pickled state dicts the keys that torchcairn would have given their owners.
#pragma once

#include "graph/graph.h"

namespace torchcairn {

// Takes what torch.compile and DataParallel add off the keys of a module's state dict.
void drop_wrappers(Vertex& weights);

// An optimizer below one of `as_saved` keeps the names of its parameters. Those are the keys of
// live objects that hand their state to set_state_dict() or its like.
void normalise_keys(Graph& graph, const std::vector<std::string>& as_saved);

}  // namespace torchcairn
