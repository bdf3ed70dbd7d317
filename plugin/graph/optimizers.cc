#include "graph/optimizers.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "graph/keyed.h"

namespace torchcairn {
namespace {

LiveParameter parameter_at(const Graph& graph, NodeId id) {
  const Node& node = graph.nodes[id];
  if (node.kind != NodeKind::kTuple || node.children.size() != 2)
    return {.tensor = node.tensor, .name = {}, .node = id};
  return {.tensor = graph.nodes[node.children[0].child].tensor,
          .name = {},
          .node = node.children[1].child};
}

// The same for all nodes of a tensor and those tied to it.
int64_t identity_of(const Graph& graph, NodeId id) {
  const TensorId tensor = graph.nodes[id].tensor;
  return tensor == kNoId ? -int64_t{id} - 1 : int64_t{tensor};
}

using OwnKeys = std::unordered_map<int64_t, std::string_view>;

// These only refer to tensors that are at home elsewhere.
bool owns_its_tensors(const Node& node) {
  return node.kind != NodeKind::kOptimizer && !is_keyed(node) && !node.is_annex();
}

// An optimizer that was read from a checkpoint is in the stored form already.
bool holds_its_parameters(const Graph& graph, const Node& node) {
  if (node.kind != NodeKind::kOptimizer) return false;
  const NodeId groups = node.child("param_groups");
  if (groups == kNoId || node.child("state") == kNoId) return false;
  return std::ranges::all_of(graph.nodes[groups].children, [&](const Edge& group) {
    const NodeId list = graph.nodes[group.child].child("params");
    return list != kNoId && graph.nodes[list].is_sequence() &&
           std::ranges::all_of(graph.nodes[list].children, [&](const Edge& parameter) {
             return parameter_at(graph, parameter.child).tensor != kNoId;
           });
  });
}

std::vector<LiveParameter> name_one(Graph& graph, NodeId optimizer, const OwnKeys& keys) {
  std::vector<LiveParameter> parameters;
  std::unordered_set<NodeId> listed;
  std::unordered_map<int64_t, NodeId> key_holders;
  const Node& groups = graph.nodes[graph.nodes[optimizer].child("param_groups")];
  for (size_t group = 0; group < groups.children.size(); ++group) {
    Node& list = graph.nodes[graph.nodes[groups.children[group].child].child("params")];
    Value::List names;
    for (const Edge& edge : list.children) {
      LiveParameter parameter = parameter_at(graph, edge.child);
      const int64_t identity = identity_of(graph, parameter.node);
      const auto key = keys.find(identity);
      const bool has_key =
          key != keys.end() &&
          key_holders.emplace(identity, parameter.node).first->second == parameter.node;
      parameter.group = group;
      parameter.name = has_key ? Value(key->second) : Value(parameters.size());
      parameter.is_repeat = !listed.insert(parameter.node).second;
      names.push_back(parameter.name);
      parameters.push_back(std::move(parameter));
    }
    list = {.value = Value::list(std::move(names)), .type_name = std::string(kParameterListType)};
  }
  for (Edge& edge : graph.nodes[graph.nodes[optimizer].child("state")].children) {
    if (!edge.is_integer) continue;
    const Value& name = parameters.at(parse_int(edge.name).value_or(-1)).name;
    edge = {parameter_segment(name), edge.child, name.kind() == Value::Kind::kInt};
  }
  return parameters;
}

}  // namespace

OptimizerParameters name_parameters(Graph& graph) {
  OptimizerParameters all;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (holds_its_parameters(graph, graph.nodes[id])) all[id];
  }
  const bool has_keyed = std::ranges::any_of(graph.nodes, is_keyed);
  if (all.empty() && !has_keyed) return all;

  const auto entries = walk_keys(graph, {.enters = owns_its_tensors, .choose_rank = own_rank});
  OwnKeys keys(entries.size());
  for (const KeyEntry& entry : entries) keys.emplace(identity_of(graph, entry.node), entry.key);
  for (auto& [optimizer, parameters] : all) parameters = name_one(graph, optimizer, keys);
  if (!has_keyed) return all;

  const auto by_place = parameters_by_place(all, walk_keys(graph, {.choose_rank = own_rank}));
  OwnKeys places;
  for (const auto& [place, it] : by_place) places.emplace(identity_of(graph, it->node), place);
  name_tensor_keys(graph, [&](NodeId id) {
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
    const auto optimizer = parameters.find(entry.node);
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
  return name.kind() == Value::Kind::kString ? name.as_string() : name.to_string();
}

}  // namespace torchcairn
