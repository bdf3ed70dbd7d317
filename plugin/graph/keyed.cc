#include "graph/keyed.h"

namespace torchcairn {

bool is_keyed(const Node& node) {
  return node.kind == NodeKind::kObject && node.type_name.starts_with(kKeyedType) &&
         node.value.is_dict();
}

void name_tensor_keys(Graph& graph, const std::function<Value::List(NodeId)>& keys_of) {
  for (Node& node : graph.nodes) {
    if (!is_keyed(node)) continue;
    Value::Items keys = node.value.items();
    for (size_t i = 0; i < keys.size() && i < node.children.size(); ++i) {
      Edge& edge = node.children[i];
      const Node& entry = graph.nodes[edge.child];
      if (entry.type_name != kKeyedEntryType) continue;
      Value::List key = keys_of(entry.children.at(0).child);
      if (!key.empty()) keys[i].first = edge.name = key[0].as_string();
      key.push_back(std::move(keys[i].second));
      keys[i].second = Value::list(std::move(key)).with_type(std::string(kTensorKey));
      edge.child = entry.children.at(1).child;
    }
    node.value = Value::dict(std::move(keys));
  }
}

void replace_tensor_keys(Node& keyed, const std::function<Value(const Value::List&)>& replace) {
  Value::Items keys = keyed.value.items();
  for (auto& [name, key] : keys) {
    if (key.type() != kTensorKey || key.as_list().empty()) continue;
    key = Value::list({replace(key.as_list()), key.as_list().back()})
              .with_type(std::string(kTensorKey));
  }
  keyed.value = Value::dict(std::move(keys));
}

}  // namespace torchcairn
