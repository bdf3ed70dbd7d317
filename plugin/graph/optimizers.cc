#include "graph/optimizers.h"

#include <algorithm>

#include "base/text.h"
#include "graph/keys.h"

namespace torchcairn {
namespace {

// An optimizer that was read from a checkpoint is in the stored form already.
bool holds_its_parameters(const Graph& graph, const Node& node) {
  if (node.kind != NodeKind::kOptimizer) return false;
  const NodeId groups = node.child("param_groups");
  if (groups == kNoId || node.child("state") == kNoId) return false;
  return std::ranges::all_of(graph.nodes[groups].children, [&](const Edge& group) {
    const NodeId list = graph.nodes[group.child].child("params");
    return list != kNoId && graph.nodes[list].is_sequence() &&
           std::ranges::all_of(graph.nodes[list].children, [&](const Edge& parameter) {
             return graph.nodes[parameter.child].kind == NodeKind::kTensor;
           });
  });
}

std::vector<LiveParameter> name_one(Graph& graph, NodeId optimizer,
                                    const std::vector<std::optional<std::string>>& keys) {
  std::vector<LiveParameter> parameters;
  const Node& groups = graph.nodes[graph.nodes[optimizer].child("param_groups")];
  for (size_t group = 0; group < groups.children.size(); ++group) {
    Node& list = graph.nodes[graph.nodes[groups.children[group].child].child("params")];
    Value::List names;
    for (const Edge& edge : list.children) {
      const TensorId tensor = graph.nodes[edge.child].tensor;
      const std::optional<std::string>& key = keys[tensor];
      names.push_back(key ? Value(*key) : Value(parameters.size()));
      parameters.push_back({tensor, group, names.back()});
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
  if (all.empty()) return all;

  const auto entries = walk_keys(graph, {.enter_optimizers = false, .choose_rank = own_rank});
  const auto views = tensor_keys(graph, entries);
  const std::vector<std::optional<std::string>> keys(views.begin(), views.end());
  for (auto& [optimizer, parameters] : all) parameters = name_one(graph, optimizer, keys);
  return all;
}

std::string parameter_segment(const Value& name) {
  return name.kind() == Value::Kind::kString ? name.as_string() : name.to_string();
}

}  // namespace torchcairn
