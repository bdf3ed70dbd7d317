#include "graph/keyed.h"

namespace torchcairn {

bool is_keyed(const Vertex& vertex) {
  return vertex.kind == VertexKind::kObject && vertex.type_name.starts_with(kKeyedType) &&
         vertex.value.is_dict();
}

void name_tensor_keys(Graph& graph, const std::function<Value::List(VertexId)>& keys_of) {
  for (Vertex& vertex : graph.vertices) {
    if (!is_keyed(vertex)) continue;
    Value::Items keys = vertex.value.items();
    for (size_t i = 0; i < keys.size() && i < vertex.children.size(); ++i) {
      Edge& edge = vertex.children[i];
      const Vertex& entry = graph.vertices[edge.child];
      if (entry.type_name != kKeyedEntryType) continue;
      Value::List key = keys_of(entry.children.at(0).child);
      if (!key.empty()) keys[i].first = edge.name = key[0].as_string();
      key.push_back(std::move(keys[i].second));
      keys[i].second = Value::list(std::move(key)).with_type(std::string(kTensorKey));
      edge.child = entry.children.at(1).child;
    }
    vertex.value = Value::dict(std::move(keys));
  }
}

void replace_tensor_keys(Vertex& keyed, const std::function<Value(const Value::List&)>& replace) {
  Value::Items keys = keyed.value.items();
  for (auto& [name, key] : keys) {
    if (key.type() != kTensorKey || key.as_list().empty()) continue;
    key = Value::list({replace(key.as_list()), key.as_list().back()})
              .with_type(std::string(kTensorKey));
  }
  keyed.value = Value::dict(std::move(keys));
}

}  // namespace torchcairn
