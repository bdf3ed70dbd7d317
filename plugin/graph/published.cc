#include "graph/published.h"

#include <algorithm>

namespace torchcairn {

PublishedForms::PublishedForms(const Graph& graph) {
  const auto has_record = [](const Vertex& vertex) {
    return vertex.kind == VertexKind::kModule && vertex.value.is_dict() &&
           std::ranges::any_of(vertex.value.as_list(), &Value::is_dict);
  };
  if (std::ranges::none_of(graph.vertices, has_record)) return;
  for (const KeyEntry& entry : walk_keys(graph)) {
    if (!has_record(graph.vertices[entry.vertex])) continue;
    for (auto& [path, fields] : graph.vertices[entry.vertex].value.items()) {
      if (fields.is_dict()) entries_[join_keys(entry.key, path)] = std::move(fields);
    }
  }
}

const Value* PublishedForms::find(std::string_view key, std::string_view field) const {
  const auto found = entries_.find(key);
  return found == entries_.end() ? nullptr : found->second.find(field);
}

std::string PublishedForms::first_with(std::string_view field, std::string_view top) const {
  for (const auto& [key, fields] : entries_) {
    if (is_under(key, top) && fields.find(field) != nullptr) return key;
  }
  return "";
}

bool PublishedForms::stays_float32(std::string_view key, DType dtype) const {
  const Value* dtypes = find(key, "float32_in");
  return dtypes != nullptr && std::ranges::count(dtypes->as_list(), Value(dtype_name(dtype))) > 0;
}

}  // namespace torchcairn
