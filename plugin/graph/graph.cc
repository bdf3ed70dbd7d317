#include "graph/graph.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "layout/box.h"

namespace torchcairn {

VertexId Vertex::child(std::string_view name) const {
  const auto found = std::ranges::find(children, name, &Edge::name);
  return found == children.end() ? kNoId : found->child;
}

bool Vertex::has_as_extra(const Edge& edge) const {
  return kind == VertexKind::kObject && value.kind() == Value::Kind::kList && !value.is_dict() &&
         std::ranges::count(value.as_list(), Value(edge.name)) > 0;
}

uint64_t TensorSpec::stored_bytes() const { return volume(shape) * element_size(stored_dtype); }

std::string TensorSpec::to_string() const {
  return formatted("{}{}", dtype_name(dtype), shape_text(shape));
}

VertexId Graph::add(Vertex vertex) {
  vertices.push_back(std::move(vertex));
  return static_cast<VertexId>(vertices.size() - 1);
}

TensorId Graph::add_tensor(TensorSpec spec) {
  tensors.push_back(std::move(spec));
  return static_cast<TensorId>(tensors.size() - 1);
}

void Graph::link(VertexId parent, std::string name, VertexId child) {
  vertices[parent].children.push_back({std::move(name), child, false});
}

void Graph::link(VertexId parent, size_t index, VertexId child) {
  vertices[parent].children.push_back({std::to_string(index), child, true});
}

std::string Graph::describe(VertexId id) const {
  const Vertex& vertex = vertices[id];
  if (vertex.kind == VertexKind::kTensor)
    return formatted("a {} tensor", tensors[vertex.tensor].to_string());
  if (vertex.kind == VertexKind::kValue)
    return "the value " + printable(vertex.value.to_string().substr(0, 60));
  if (vertex.kind == VertexKind::kComposite) return "a " + printable(vertex.type_name);
  const std::string_view name = kind_name(vertex.kind);
  return formatted("{} {}", name.starts_with('o') ? "an" : "a", name);
}

std::string_view kind_name(VertexKind kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"value", "tensor", "dict", "list", "tuple", "module", "optimizer", "record",
       "per-rank state", "composite tensor", "object"});
  return kNames.at(static_cast<size_t>(kind));
}

}  // namespace torchcairn
