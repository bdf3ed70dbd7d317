#include "graph/optimizers.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "graph/keyed.h"

namespace torchcairn {
namespace {

LiveParameter parameter_at(const Graph& graph, VertexId id) {
  const Vertex& vertex = graph.vertices[id];
  if (vertex.kind != VertexKind::kTuple || vertex.children.size() != 2)
    return {.tensor = vertex.tensor, .name = {}, .vertex = id};
  return {.tensor = graph.vertices[vertex.children[0].child].tensor,
          .name = {},
          .vertex = vertex.children[1].child};
}

// The same for all vertices of a tensor and those tied to it.
int64_t identity_of(const Graph& graph, VertexId id) {
  const TensorId tensor = graph.vertices[id].tensor;
  return tensor == kNoId ? -int64_t{id} - 1 : int64_t{tensor};
}

using OwnKeys = std::unordered_map<int64_t, std::string_view>;

// Some vertices only refer to tensors that are at home elsewhere.
bool owns_its_tensors(const Vertex& vertex) {
  return vertex.kind != VertexKind::kOptimizer && !is_keyed(vertex) && !vertex.is_annex();
}

// An optimizer that was read from a checkpoint is in the stored form already.
bool holds_its_parameters(const Graph& graph, const Vertex& vertex) {
  if (vertex.kind != VertexKind::kOptimizer) return false;
  const VertexId groups = vertex.child("param_groups");
  if (groups == kNoId || vertex.child("state") == kNoId) return false;
  return std::ranges::all_of(graph.vertices[groups].children, [&](const Edge& group) {
    const VertexId list = graph.vertices[group.child].child("params");
    return list != kNoId && graph.vertices[list].is_sequence() &&
           std::ranges::all_of(graph.vertices[list].children, [&](const Edge& parameter) {
             return parameter_at(graph, parameter.child).tensor != kNoId;
           });
  });
}

// Gives no key to two parameters of one optimizer.
class ParameterNamer {
 public:
  ParameterNamer(const Graph& graph, const std::vector<KeyEntry>& entries, const OwnKeys& keys)
      : graph_(graph), entries_(entries), keys_(keys) {}

  Value name(VertexId parameter, const Value& in_module, size_t position) {
    const int64_t identity = identity_of(graph_, parameter);
    const auto first = keys_.find(identity);
    std::optional<std::string_view> key;
    if (first != keys_.end()) key = first->second;
    if (is_key(in_module) && (first == keys_.end() || has_key(identity, in_module.as_string()))) {
      key = in_module.as_string();
    }
    const bool is_free = key && holders_.emplace(*key, parameter).first->second == parameter;
    return is_free ? Value(*key) : Value(position);
  }

 private:
  bool has_key(int64_t identity, std::string_view key) {
    if (by_key_.empty()) {
      for (const KeyEntry& entry : entries_) by_key_.emplace(entry.key, entry.vertex);
    }
    const auto found = by_key_.find(key);
    return found != by_key_.end() && identity_of(graph_, found->second) == identity;
  }

  const Graph& graph_;
  const std::vector<KeyEntry>& entries_;
  const OwnKeys& keys_;
  std::unordered_map<std::string_view, VertexId> by_key_;  // Built on first use.
  std::unordered_map<std::string, VertexId> holders_;
};

std::vector<LiveParameter> name_one(Graph& graph, VertexId optimizer, ParameterNamer namer) {
  std::vector<LiveParameter> parameters;
  std::unordered_set<VertexId> listed;
  const Vertex& groups = graph.vertices[graph.vertices[optimizer].child("param_groups")];
  for (size_t group = 0; group < groups.children.size(); ++group) {
    Vertex& list = graph.vertices[graph.vertices[groups.children[group].child].child("params")];
    Value::List names;
    for (const Edge& edge : list.children) {
      LiveParameter parameter = parameter_at(graph, edge.child);
      const bool has_modules = list.value.kind() == Value::Kind::kList;
      const Value in_module = has_modules ? list.value.as_list().at(names.size()) : Value();
      parameter.group = group;
      parameter.name = namer.name(parameter.vertex, in_module, parameters.size());
      parameter.is_repeat = !listed.insert(parameter.vertex).second;
      names.push_back(parameter.name);
      parameters.push_back(std::move(parameter));
    }
    list = {.value = Value::list(std::move(names)), .type_name = std::string(kParameterListType)};
  }
  for (Edge& edge : graph.vertices[graph.vertices[optimizer].child("state")].children) {
    if (!edge.is_integer) continue;
    const Value& name = parameters.at(parse_int(edge.name).value_or(-1)).name;
    edge = {parameter_segment(name), edge.child, name.kind() == Value::Kind::kInt};
  }
  return parameters;
}

}  // namespace

OptimizerParameters name_parameters(Graph& graph) {
  OptimizerParameters all;
  for (VertexId id = 0; id < graph.vertices.size(); ++id) {
    if (holds_its_parameters(graph, graph.vertices[id])) all[id];
  }
  const bool has_keyed = std::ranges::any_of(graph.vertices, is_keyed);
  if (all.empty() && !has_keyed) return all;

  const auto entries = walk_keys(graph, {.enters = owns_its_tensors, .choose_rank = own_rank});
  OwnKeys keys(entries.size());
  for (const KeyEntry& entry : entries) keys.emplace(identity_of(graph, entry.vertex), entry.key);
  for (auto& [optimizer, parameters] : all)
    parameters = name_one(graph, optimizer, {graph, entries, keys});
  if (!has_keyed) return all;

  const auto by_place = parameters_by_place(all, walk_keys(graph, {.choose_rank = own_rank}));
  OwnKeys places;
  for (const auto& [place, it] : by_place) places.emplace(identity_of(graph, it->vertex), place);
  name_tensor_keys(graph, [&](VertexId id) {
    Value::List found;
    for (const OwnKeys* known : {&keys, &places}) {
      if (const auto key = known->find(identity_of(graph, id)); key != known->end())
        found.emplace_back(key->second);
    }
    return found;
  });
  return all;
}

std::map<std::string, const LiveParameter*> parameters_by_place(
    const OptimizerParameters& parameters, const std::vector<KeyEntry>& entries) {
  std::map<std::string, const LiveParameter*> found;
  for (const KeyEntry& entry : entries) {
    const auto optimizer = parameters.find(entry.vertex);
    if (optimizer == parameters.end()) continue;
    std::map<size_t, size_t> counts;
    for (const LiveParameter& it : optimizer->second) {
      const auto place = formatted("param_groups.{}.params.{}", it.group, counts[it.group]++);
      found.emplace(join_keys(entry.key, place), &it);
    }
  }
  return found;
}

bool is_live_option(std::string_view name) {
  constexpr auto kLiveOptions = std::to_array<std::string_view>(
      {"params", "param_names", "foreach", "fused", "capturable", "differentiable"});
  return std::ranges::count(kLiveOptions, name) > 0;
}

std::string parameter_segment(const Value& name) {
  return is_key(name) ? name.as_string() : name.to_string();
}

}  // namespace torchcairn
