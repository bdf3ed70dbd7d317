#include "graph/stages.h"

#include <algorithm>
#include <set>

#include "graph/optimizers.h"

namespace torchcairn {
namespace {

// The vertex that all these ranks have at a place, or else the place itself.
VertexId common_to(const Graph& graph, VertexId place, const std::vector<int>& ranks) {
  const Vertex& vertex = graph.vertices[place];
  if (vertex.kind != VertexKind::kPerRank || vertex.type_name.empty()) return place;
  const VertexId first = vertex.child(std::to_string(ranks[0]));
  const auto has_first = [&](int rank) {
    const VertexId own = vertex.child(std::to_string(rank));
    return own == first ||
           (own != kNoId && graph.vertices[own].is_leaf() && same_leaf(graph, own, first));
  };
  return first != kNoId && std::ranges::all_of(ranks, has_first) ? first : place;
}

Vertex own_group(Graph& graph, VertexId united, const Stage::Group& group,
                 const std::vector<int>& ranks) {
  Vertex own{.kind = VertexKind::kDict};
  for (const std::string& name : group.entries) {
    const VertexId place = graph.vertices[united].child(name);
    if (place == kNoId) continue;
    const VertexId child =
        name == "params"
            ? graph.add({.value = group.parameters, .type_name = std::string(kParameterListType)})
            : common_to(graph, place, ranks);
    own.children.push_back({name, child});
  }
  return own;
}

bool have_same_options(const Graph& graph, const Vertex& a, const Vertex& b) {
  return std::ranges::equal(a.children, b.children, [&](const Edge& left, const Edge& right) {
    return left.name == right.name &&
           (is_live_option(left.name) || left.child == right.child ||
            (graph.vertices[left.child].is_leaf() && same_leaf(graph, left.child, right.child)));
  });
}

void append_parameters(Graph& graph, Vertex& group, const Vertex& more) {
  for (Edge& edge : group.children) {
    if (edge.name != "params" && edge.name != "param_names") continue;
    Vertex list = graph.vertices[edge.child];
    const Value& added = graph.vertices[more.child(edge.name)].value;
    if (list.value.kind() != Value::Kind::kList || added.kind() != Value::Kind::kList) continue;
    Value::List names = list.value.as_list();
    names.insert(names.end(), added.as_list().begin(), added.as_list().end());
    list.value = Value::list(std::move(names));
    edge.child = graph.add(std::move(list));
  }
}

}  // namespace

void add_stage(std::vector<Stage>& stages, const Graph& local, const Vertex& optimizer, int rank) {
  const VertexId list = optimizer.child("param_groups");
  if (list == kNoId) return;
  std::vector<Stage::Group> groups;
  for (const Edge& edge : local.vertices[list].children) {
    Stage::Group& group = groups.emplace_back();
    for (const Edge& entry : local.vertices[edge.child].children) {
      group.entries.push_back(entry.name);
      const Vertex& vertex = local.vertices[entry.child];
      if (vertex.type_name == kParameterListType) group.parameters = vertex.value;
    }
  }
  auto known = std::ranges::find(stages, groups, &Stage::groups);
  if (known == stages.end()) known = stages.insert(known, {std::move(groups), {}});
  known->ranks.push_back(rank);
}

bool are_pipeline_stages(std::span<const Stage> stages) {
  if (stages.size() < 2) return false;
  std::set<std::string_view> seen;
  const auto is_new_key = [&](const Value& name) {
    return name.kind() == Value::Kind::kString && seen.insert(name.as_string()).second;
  };
  return std::ranges::all_of(stages, [&](const Stage& stage) {
    return std::ranges::all_of(stage.groups, [&](const Stage::Group& group) {
      return group.parameters.kind() == Value::Kind::kList &&
             std::ranges::all_of(group.parameters.as_list(), is_new_key);
    });
  });
}

void list_groups_of_stages(Graph& graph, VertexId optimizer, std::span<const Stage> stages,
                           int world_size) {
  const VertexId list = graph.vertices[optimizer].child("param_groups");
  if (list == kNoId || graph.vertices[list].kind != VertexKind::kList) return;
  const std::vector<Edge> united = graph.vertices[list].children;
  std::vector<Vertex> groups;
  std::vector<std::vector<size_t>> made_from(united.size());
  Value::List by_rank(world_size, Value::list({}));
  for (const Stage& stage : stages) {
    Value::List positions;
    for (size_t i = 0; i < stage.groups.size(); ++i) {
      Vertex own = own_group(graph, united.at(i).child, stage.groups[i], stage.ranks);
      const auto alike = std::ranges::find_if(
          made_from[i], [&](size_t known) { return have_same_options(graph, groups[known], own); });
      if (alike != made_from[i].end()) {
        positions.emplace_back(*alike);
        append_parameters(graph, groups[*alike], own);
      } else {
        positions.emplace_back(made_from[i].emplace_back(groups.size()));
        groups.push_back(std::move(own));
      }
    }
    for (const int rank : stage.ranks) by_rank.at(rank) = Value::list(positions);
  }
  graph.vertices[list] = {.kind = VertexKind::kList, .value = Value::list(std::move(by_rank))};
  for (size_t i = 0; i < groups.size(); ++i) graph.link(list, i, graph.add(std::move(groups[i])));
}

std::optional<std::vector<size_t>> positions_of_own_groups(const Vertex& groups, int rank) {
  if (groups.value.kind() != Value::Kind::kList || groups.value.as_list().empty())
    return std::nullopt;
  const Value::List& by_rank = groups.value.as_list();
  std::vector<size_t> positions;
  for (const Value& position : by_rank[rank % by_rank.size()].as_list())
    positions.push_back(static_cast<size_t>(position.as_int()));
  return positions;
}

}  // namespace torchcairn
