#pragma once

#include "graph/keys.h"

namespace torchcairn {

// The same things under new keys, with the same tensor ids. What moves goes into the innermost
// mapping above its new key, and a mapping that this empties is dropped. An optimizer's slots
// follow their parameters. Throws InvalidArgumentError if two things would have one key.
Graph with_new_keys(const Graph& graph, const Renames& renames);

}  // namespace torchcairn
