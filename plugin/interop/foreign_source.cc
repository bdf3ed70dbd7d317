#include "interop/foreign_source.h"

#include <algorithm>

#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"
#include "layout/box.h"
#include "layout/coverage.h"
#include "storage/location.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr std::string_view kStandInType = "unreadable";

// A module that ZeRO-3 has partitioned keeps a tensor without elements for each parameter.
bool could_be_placeholder(const Graph& graph, const Node& node) {
  return node.tensor != kNoId && graph.tensors[node.tensor].shape == Shape{0};
}

}  // namespace

Node stand_in(std::string reason) {
  return {.value = std::move(reason), .type_name = std::string(kStandInType)};
}

void ForeignSource::find_stand_ins() {
  const auto is_suspect = [&](const Node& node) {
    return node.type_name == kStandInType || could_be_placeholder(graph_, node);
  };
  if (std::ranges::none_of(graph_.nodes, is_suspect)) return;
  for (const KeyEntry& entry : walk_keys(graph_)) {
    Node& node = graph_.nodes[entry.node];
    if (could_be_placeholder(graph_, node) && entry.key.ends_with(".weight")) {
      node = stand_in(
          "it is an empty placeholder, as DeepSpeed's ZeRO-3 leaves of a parameter that it has "
          "partitioned. The weights are in the engine's own checkpoint. Pass its directory");
    }
    if (node.type_name == kStandInType) stand_ins_[entry.key] = node.value.as_string();
  }
}

void ForeignSource::finish_opening(std::string producer) {
  if (graph_.nodes.size() > kMaxNodes)
    throw UnsupportedError(formatted("{} holds more than {} things", quote(path_), kMaxNodes));
  find_stand_ins();
  summary_.producer = std::move(producer);
  if (const std::optional<FileInfo> info = Location::resolve(path_).stat())
    summary_.time = info->modified;
  count_tensors(graph_, summary_);

  std::vector<std::string> lines;
  for (const auto& [key, reason] : passed_over_)
    lines.push_back(formatted("{} ({})", quote(key), reason));
  if (!lines.empty())
    log_warning(formatted("{} holds more than its state: {}", quote(path_), join_first(lines, 20)));
}

void check_tiling(const Shape& shape, std::span<const Box* const> boxes, const std::string& what) {
  std::vector<const Box*> filled;
  for (const Box* box : boxes) {
    if (!lies_within(*box, shape))
      throw CorruptionError(
          formatted("{} has a part outside its shape {}", what, shape_text(shape)));
    if (volume(box->shape) > 0) filled.push_back(box);
  }
  if (volume(shape) == 0) return;
  if (const auto fault = check_coverage(whole(shape), filled))
    throw CorruptionError(
        formatted("the parts of {} do not make a whole: {}", what, fault->to_string()));
}

std::vector<TensorId> drop_unreachable(Graph& graph) {
  Graph kept;
  std::vector<NodeId> new_nodes(graph.nodes.size(), kNoId);
  std::vector<TensorId> new_tensors(graph.tensors.size(), kNoId);
  std::vector<TensorId> former;
  const auto keep = [&](NodeId id) {
    if (new_nodes[id] != kNoId) return new_nodes[id];
    if (TensorId& tensor = graph.nodes[id].tensor; tensor != kNoId) {
      if (new_tensors[tensor] == kNoId) {
        new_tensors[tensor] = kept.add_tensor(std::move(graph.tensors[tensor]));
        former.push_back(tensor);
      }
      tensor = new_tensors[tensor];
    }
    return new_nodes[id] = kept.add(std::move(graph.nodes[id]));
  };
  for (NodeId id = keep(kRoot); id < kept.nodes.size(); ++id) {
    std::vector<Edge> edges = std::move(kept.nodes[id].children);
    for (Edge& edge : edges) edge.child = keep(edge.child);
    kept.nodes[id].children = std::move(edges);
  }
  graph = std::move(kept);
  return former;
}

}  // namespace torchcairn
