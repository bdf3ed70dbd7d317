#include "interop/foreign_keys.h"

#include <algorithm>

#include "base/text.h"
#include "graph/keys.h"

namespace torchcairn {
namespace {

using Segments = std::vector<std::string_view>;

Segments segments_outside_compile(std::string_view key) {
  Segments segments = split(key, '.');
  std::erase(segments, "_orig_mod");
  return segments;
}

bool holds_weights(const Graph& graph, const Vertex& vertex) {
  return vertex.is_mapping() && !vertex.children.empty() &&
         std::ranges::all_of(vertex.children, [&](const Edge& edge) {
           return !edge.is_integer && (vertex.kind == VertexKind::kModule ||
                                       graph.vertices[edge.child].tensor != kNoId);
         });
}

// The vertices that list an optimizer's parameters by name. None if it is no optimizer's state.
std::vector<VertexId> parameter_lists(const Graph& graph, const Vertex& vertex) {
  const VertexId groups = vertex.children.size() == 2 ? vertex.child("param_groups") : kNoId;
  if (groups == kNoId || vertex.child("state") == kNoId) return {};
  std::vector<VertexId> lists;
  for (const Edge& group : graph.vertices[groups].children) {
    const VertexId list = graph.vertices[group.child].child("params");
    if (list == kNoId) return {};
    const Value& names = graph.vertices[list].value;
    if (names.kind() != Value::Kind::kList) continue;
    if (std::ranges::count(names.as_list(), Value::Kind::kString, &Value::kind) !=
        std::ssize(names.as_list()))
      return {};
    lists.push_back(list);
  }
  return lists;
}

// The key of the one dict, besides the optimizer's own, that has all of these names.
std::optional<std::string> owner_of(const std::set<std::string, std::less<>>& names, VertexId slots,
                                    const Graph& graph, const std::vector<KeyEntry>& entries) {
  std::vector<std::string> owners;
  for (EntryId id = 0; id < entries.size(); ++id) {
    const std::vector<Edge>& edges = graph.vertices[entries[id].vertex].children;
    if (entries[id].vertex == slots || entries[id].expansion != id || edges.size() < names.size())
      continue;
    const auto is_named = [&](const Edge& edge) { return names.contains(edge.name); };
    if (std::ranges::count_if(edges, is_named) == std::ssize(names))
      owners.push_back(entries[id].key);
  }
  if (owners.size() > 1) {  // Such as a model and its average.
    std::erase_if(owners, [](std::string_view key) {
      return last_segment(key) != "model" && last_segment(key) != "state_dict";
    });
  }
  return owners.size() == 1 ? std::optional(owners[0]) : std::nullopt;
}

// get_state_dict() names parameters from their model down. Here, keys start at the root.
void qualify_parameters(Graph& graph, const std::vector<KeyEntry>& entries, VertexId optimizer) {
  const std::vector<VertexId> lists = parameter_lists(graph, graph.vertices[optimizer]);
  std::set<std::string, std::less<>> names;
  for (const VertexId list : lists) {
    for (const Value& name : graph.vertices[list].value.as_list()) names.insert(name.as_string());
  }
  if (names.empty()) return;
  const VertexId slots = graph.vertices[optimizer].child("state");
  const std::optional<std::string> owner = owner_of(names, slots, graph, entries);
  if (!owner) return;
  for (const VertexId list : std::set(lists.begin(), lists.end())) {
    Value::List keys;
    for (const Value& name : graph.vertices[list].value.as_list())
      keys.emplace_back(join_keys(*owner, name.as_string()));
    graph.vertices[list].value = Value::list(std::move(keys));
  }
  for (Edge& edge : graph.vertices[slots].children) {
    if (names.contains(edge.name)) edge.name = join_keys(*owner, edge.name);
  }
}

}  // namespace

void drop_wrappers(Vertex& weights) {
  std::vector<Segments> paths;
  for (const Edge& edge : weights.children) paths.push_back(segments_outside_compile(edge.name));
  size_t depth = 0;
  const auto is_wrapped = [&](const Segments& it) {
    return it.size() > depth + 1 && it[depth] == "module";
  };
  while (std::ranges::all_of(paths, is_wrapped)) ++depth;
  const auto name_of = [&](const Segments& path) {
    return join(path | std::views::drop(depth), ".");
  };
  std::vector<std::string> names;
  for (const Segments& path : paths) names.push_back(name_of(path));
  if (std::ranges::equal(names, weights.children, {}, {}, &Edge::name) ||
      std::set(names.begin(), names.end()).size() != names.size())
    return;
  for (size_t i = 0; i < names.size(); ++i) weights.children[i].name = std::move(names[i]);
  if (weights.kind != VertexKind::kModule) return;
  // A module's version comes after its wrapper's, and replaces it.
  std::map<std::string, Value> versions;
  for (const auto& [path, version] : weights.value.items())
    versions[name_of(segments_outside_compile(path))] = version;
  weights.value = Value::dict({versions.begin(), versions.end()});
}

void normalise_keys(Graph& graph, const std::vector<std::string>& as_saved) {
  for (Vertex& vertex : graph.vertices) {
    if (holds_weights(graph, vertex)) drop_wrappers(vertex);
  }
  const std::vector<KeyEntry> entries = walk_keys(graph);
  for (EntryId id = 0; id < entries.size(); ++id) {
    const auto holds_it = [&](const std::string& key) { return is_under(entries[id].key, key); };
    if (entries[id].expansion == id && std::ranges::none_of(as_saved, holds_it))
      qualify_parameters(graph, entries, entries[id].vertex);
  }
}

}  // namespace torchcairn
