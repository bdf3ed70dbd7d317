// What torch::optim writes, in the form of graph/optimizers.h. It names each parameter by the
// address that it had, so here they go by position.
#pragma once

#include "interop/archives/values.h"

namespace torchcairn::archives {

// Whether torch::optim itself writes an attribute of this name. A subclass may add others.
bool is_optimizer_attribute(std::string_view name);
bool is_optimizer(const Item::Attributes& attributes);

// Adds the vertex with `state` and `param_groups`.
VertexId add_optimizer(Contents& contents, ItemReader& items, const Item& object,
                       const Place& place);

}  // namespace torchcairn::archives
