#include "graph/graph.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "layout/box.h"

namespace torchcairn {

NodeId Node::child(std::string_view name) const {
  const auto found = std::ranges::find(children, name, &Edge::name);
  return found == children.end() ? kNoId : found->child;
}

bool Node::has_as_extra(const Edge& edge) const {
  return kind == NodeKind::kObject && value.kind() == Value::Kind::kList && !value.is_dict() &&
         std::ranges::count(value.as_list(), Value(edge.name)) > 0;
}

uint64_t TensorSpec::stored_bytes() const { return volume(shape) * element_size(stored_dtype); }

std::string TensorSpec::to_string() const {
  return formatted("{}{}", dtype_name(dtype), shape_text(shape));
}

NodeId Graph::add(Node node) {
  nodes.push_back(std::move(node));
  return static_cast<NodeId>(nodes.size() - 1);
}

TensorId Graph::add_tensor(TensorSpec spec) {
  tensors.push_back(std::move(spec));
  return static_cast<TensorId>(tensors.size() - 1);
}

void Graph::link(NodeId parent, std::string name, NodeId child) {
  nodes[parent].children.push_back({std::move(name), child, false});
}

void Graph::link(NodeId parent, size_t index, NodeId child) {
  nodes[parent].children.push_back({std::to_string(index), child, true});
}

std::string Graph::describe(NodeId id) const {
  const Node& node = nodes[id];
  if (node.kind == NodeKind::kTensor)
    return formatted("a {} tensor", tensors[node.tensor].to_string());
  if (node.kind == NodeKind::kValue)
    return "the value " + printable(node.value.to_string().substr(0, 60));
  if (node.kind == NodeKind::kComposite) return "a " + printable(node.type_name);
  const std::string_view name = kind_name(node.kind);
  return formatted("{} {}", name.starts_with('o') ? "an" : "a", name);
}

std::string_view kind_name(NodeKind kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"value", "tensor", "dict", "list", "tuple", "module", "optimizer", "record",
       "per-rank state", "composite tensor", "object"});
  return kNames.at(static_cast<size_t>(kind));
}

}  // namespace torchcairn
