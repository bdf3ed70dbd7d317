#include "private/rows.h"

#include "base/text.h"
#include "format/hash.h"
#include "graph/marks.h"
#include "private/wire.h"
#include "torchcairn/errors.h"

namespace torchcairn::ops {
namespace {

int64_t complement(int64_t number) { return -number - 1; }

Edge to_edge(const Value& name, VertexId child) {
  const bool is_integer = name.kind() == Value::Kind::kInt;
  return {is_integer ? std::to_string(name.as_int()) : name.as_string(), child, is_integer};
}

Value edge_name_of(const Edge& edge) {
  const Maybe<int64_t> index = edge.is_integer ? parse_int(edge.name) : std::nullopt;
  return index ? Value(*index) : Value(edge.name);
}

template <typename Item>
std::vector<Item> items_in(std::string_view bytes) {
  std::vector<Item> items(bytes.size() / sizeof(Item));
  bytes.copy(reinterpret_cast<char*>(items.data()), items.size() * sizeof(Item));
  return items;
}

template <typename Item>
std::string hash_of_items(const std::vector<Item>& items) {
  return hash_of({reinterpret_cast<const char*>(items.data()), items.size() * sizeof(Item)});
}

}  // namespace

std::vector<int32_t> unpacked(std::string_view numbers) { return items_in<int32_t>(numbers); }

Rows::Rows(std::string_view heads, std::string_view children, std::string labels)
    : heads_(items_in<Head>(heads)), children_(unpacked(children)), labels_(std::move(labels)) {
  if (std::ranges::any_of(children_, [&](int32_t it) { return it >= std::ssize(heads_); }))
    throw InvalidArgumentError("an edge leads to no row");
}

void Rows::resolve_tensors(const std::function<TensorId(size_t)>& id_of) {
  for (const int32_t child : children_) {
    if (child >= 0) continue;
    const size_t position = complement(child);
    if (position >= ids_.size()) ids_.resize(position + 1, kNoId);
    if (ids_[position] == kNoId) ids_[position] = id_of(position);
  }
}

std::string Rows::hash() const {
  return hash_of_items(heads_) + hash_of_items(children_) + hash_of_items(ids_) + hash_of(labels_);
}

std::map<VertexId, size_t> Rows::add_vertices(Graph& graph, Value::List values) const {
  const Value columns = from_wire(labels_);
  const auto label = [&](size_t column, VertexId row) -> const Value& {
    return columns.as_list().at(column).as_list().at(row);
  };
  std::map<VertexId, size_t> refused;
  const auto as_tensor = [&](VertexId id, Vertex vertex, int32_t reference) {
    vertex.tensor = ids_.at(complement(reference));
    if (vertex.tensor != kNoId) return vertex;
    refused[id] = complement(reference);
    return Vertex{.type_name = std::string(kRefusedType)};
  };
  size_t next_child = 0;
  const auto add_child = [&]() -> VertexId {
    const int32_t child = children_.at(next_child++);
    if (child >= 0) return child;
    return graph.add(as_tensor(graph.vertices.size(), {.kind = VertexKind::kTensor}, child));
  };
  const auto add_children = [](Vertex& parent, const Value& names, const auto& add) {
    parent.children.reserve(names.as_list().size());
    for (const Value& name : names.as_list()) parent.children.push_back(to_edge(name, add()));
  };

  graph.vertices.reserve(heads_.size() + ids_.size() * 3 / 2);
  graph.vertices.resize(heads_.size());
  size_t next_value = 0;
  for (VertexId id = 0; id < heads_.size(); ++id) {
    const Head& head = heads_[id];
    const size_t end = next_child + head.child_count;
    Vertex vertex{.kind = static_cast<VertexKind>(head.kind),
                  .type_name = label(0, id).as_string(),
                  .traits = to_traits(head.traits, kVertexTraits)};
    vertex.traits.role = static_cast<Role>(head.role);
    vertex.traits.on_resize = static_cast<OnResize>(head.on_resize);
    if (vertex.type_name == kTableType) {
      vertex = {.kind = VertexKind::kDict};
      add_children(vertex, label(2, id), [&] {
        Vertex inner{.kind = VertexKind::kDict, .traits = {.role = Role::kFixed}};
        add_children(inner, label(1, id), add_child);
        return graph.add(std::move(inner));
      });
    } else if (vertex.kind == VertexKind::kValue) {
      vertex.value = std::move(values.at(next_value++));
      add_children(vertex, label(2, id), add_child);
    } else {
      vertex.value = label(1, id);
      const size_t first = next_child;
      add_children(vertex, label(2, id), add_child);
      if (vertex.kind == VertexKind::kTensor)
        vertex = as_tensor(id, std::move(vertex), children_.at(first));
    }
    graph.vertices[id] = std::move(vertex);
    next_child = end;
  }
  return refused;
}

c10::IValue to_columns(const Graph& graph, const std::vector<VertexId>& wanted) {
  Ints references;
  int64_t row_count = 0;
  for (const Vertex& vertex : graph.vertices) {
    const bool is_ordinary_tensor = vertex.kind == VertexKind::kTensor && vertex.type_name.empty();
    references.push_back(is_ordinary_tensor ? complement(vertex.tensor) : row_count++);
  }
  Ints forms;
  std::vector<Ints> children;
  Value::List type_names;
  Value::List values;
  Value::List names;
  for (VertexId id = 0; id < graph.vertices.size(); ++id) {
    if (references[id] < 0) continue;
    const Vertex& vertex = graph.vertices[id];
    Value::List own_names;
    Ints& own_children = children.emplace_back();
    if (vertex.kind == VertexKind::kTensor) own_children.push_back(complement(vertex.tensor));
    for (const Edge& edge : vertex.children) {
      own_names.push_back(edge_name_of(edge));
      own_children.push_back(references.at(edge.child));
    }
    forms.push_back(static_cast<int64_t>(vertex.kind));
    type_names.emplace_back(vertex.type_name);
    values.push_back(vertex.value);
    names.push_back(Value::list(std::move(own_names)));
  }
  Value::List labels;
  for (Value::List* column : {&type_names, &values, &names})
    labels.push_back(Value::list(std::move(*column)));
  Ints found;
  for (const VertexId id : wanted) found.push_back(references.at(id));
  return std::tuple(std::move(forms), std::move(children), to_wire(Value::list(std::move(labels))),
                    std::move(found));
}

}  // namespace torchcairn::ops
