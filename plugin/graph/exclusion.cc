#include "graph/exclusion.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "graph/fit.h"
#include "graph/marks.h"
#include "graph/optimizers.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A copy of the vertex without what is excluded, since other keys may lead to the vertex itself.
Vertex without_excluded(Graph& graph, VertexId id, const std::string& key,
                        const Selection& selection) {
  Vertex copy = graph.vertices[id];
  std::vector<Edge> kept;
  for (Edge& edge : copy.children) {
    const std::string below = copy.kind == VertexKind::kPerRank ? key : join_keys(key, edge.name);
    const Selected selected = selection.of(below);
    if (selected == Selected::kNo) continue;
    if (selected == Selected::kPartly && !edge.name.empty())
      edge.child = graph.add(without_excluded(graph, edge.child, below, selection));
    kept.push_back(std::move(edge));
  }
  copy.children = std::move(kept);
  return copy;
}

// `below` is a key within the optimizer.
bool names_future_slots(const Graph& graph, const Vertex& optimizer, std::string_view below) {
  const VertexId state = optimizer.child("state");
  const VertexId groups = optimizer.child("param_groups");
  if (state == kNoId || groups == kNoId || !is_under(below, "state")) return false;
  below = relative_key(below, "state");
  for (const Edge& group : graph.vertices[groups].children) {
    const VertexId list = graph.vertices[group.child].child("params");
    if (list == kNoId || graph.vertices[list].type_name != kParameterListType) continue;
    for (const Value& parameter : graph.vertices[list].value.as_list()) {
      const std::string name = parameter_segment(parameter);
      if (is_under(name, below)) return true;
      if (is_under(below, name) && graph.vertices[state].child(name) == kNoId) return true;
    }
  }
  return false;
}

// Whether `below`, which is no key within the vertex, may come to be one.
bool may_have(const Graph& graph, const Vertex& vertex, std::string_view below, Growth growth) {
  if (vertex.type_name == kRefusedType) return true;
  if (vertex.kind == VertexKind::kOptimizer) return names_future_slots(graph, vertex, below);
  if (vertex.kind == VertexKind::kModule && vertex.value.is_dict()) {
    return std::ranges::any_of(vertex.value.items(),
                               [&](const auto& item) { return is_under(item.first, below); });
  }
  const bool is_empty = vertex.kind == VertexKind::kValue
                            ? vertex.value.is_none()
                            : !vertex.is_leaf() && vertex.children.empty();
  return growth == Growth::kExpected && is_empty;
}

}  // namespace

void cut_excluded(Graph& graph, const std::vector<std::string>& exclude) {
  if (exclude.empty()) return;
  const Selection selection({}, exclude);
  if (selection.of("") == Selected::kNo)
    throw InvalidArgumentError("exclude names the whole state. Name the keys to leave out");
  graph.vertices[kRoot] = without_excluded(graph, kRoot, "", selection);
}

std::vector<std::string> idle_prefixes(const std::vector<std::string>& prefixes, const Graph& graph,
                                       const std::vector<KeyEntry>& entries, Growth growth) {
  const Selection sorted(prefixes);
  std::set<std::string_view> idle(sorted.prefixes().begin(), sorted.prefixes().end());
  erase_met_prefixes(idle, entries);
  for (const KeyEntry& entry : entries) {
    auto next = idle.upper_bound(entry.key);
    while (next != idle.end() && next->starts_with(entry.key)) {
      const bool is_met =
          is_under(*next, entry.key) &&
          may_have(graph, graph.vertices[entry.vertex], relative_key(*next, entry.key), growth);
      next = is_met ? idle.erase(next) : std::next(next);
    }
  }
  return {idle.begin(), idle.end()};
}

void check_nothing_left_out(const Graph& part, std::string_view key) {
  if (std::ranges::count(part.vertices, kRefusedType, &Vertex::type_name) == 0) return;
  for (const KeyEntry& entry : walk_keys(part)) {
    if (part.vertices[entry.vertex].type_name != kRefusedType) continue;
    throw UnsupportedError(
        formatted("cannot read {}: {}", key_text(join_keys(key, entry.key)), kLeftOutOfSave));
  }
}

void refuse_idle(std::string_view option, const std::vector<std::string>& idle,
                 std::string_view advice) {
  if (idle.empty()) return;
  throw InvalidArgumentError(
      formatted("{} names {}, but there is no such key. A key is the whole path from the top of "
                "the state, and is taken by whole segments{}{}",
                option, quote(idle[0]), advice.empty() ? "" : ". ", advice));
}

}  // namespace torchcairn
