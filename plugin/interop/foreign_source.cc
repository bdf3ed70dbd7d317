#include "interop/foreign_source.h"

#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"
#include "layout/box.h"
#include "layout/coverage.h"
#include "storage/location.h"
#include "torchcairn/errors.h"

namespace torchcairn {

void ForeignSource::finish_opening(std::string producer) {
  if (graph_.nodes.size() > kMaxNodes)
    throw UnsupportedError(formatted("{} holds more than {} things", quote(path_), kMaxNodes));
  summary_.producer = std::move(producer);
  if (const std::optional<FileInfo> info = Location::resolve(path_).stat())
    summary_.time = info->modified;
  count_tensors(graph_, summary_);

  std::vector<std::string> lines;
  for (const auto& [key, reason] : unreadable_)
    lines.push_back(formatted("{} ({})", quote(key), reason));
  if (!lines.empty())
    log_warning(formatted("{} holds what cannot be read: {}", quote(path_), join_first(lines, 20)));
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
