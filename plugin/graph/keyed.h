// A dict whose keys are not all names is a kObject with a type name that starts with kKeyedType.
// Its value is a dict from the names of its edges to its keys.
//
// A key that is a tensor is a list of type kTensorKey: the keys under which the state has that
// tensor, best first, and last something of the adapter's to fall back on. The first key names the
// edge. Adapters give only the fallback, and as the child a kKeyedEntry: [the tensor, the item].
#pragma once

#include <functional>

#include "graph/graph.h"

namespace torchcairn {

constexpr std::string_view kKeyedType = "torchcairn.keyed";
constexpr std::string_view kKeyedEntryType = "torchcairn.keyed_entry";
constexpr std::string_view kTensorKey = "tensor key";

bool is_keyed(const Vertex& vertex);

// Turns what an adapter has described into the stored form.
void name_tensor_keys(Graph& graph, const std::function<Value::List(VertexId)>& keys_of);

// Makes each tensor key of a keyed dict the list [what `replace` makes of it, its fallback].
void replace_tensor_keys(Vertex& keyed, const std::function<Value(const Value::List&)>& replace);

}  // namespace torchcairn
