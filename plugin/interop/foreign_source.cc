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
bool could_be_placeholder(const Graph& graph, const Vertex& vertex) {
  return vertex.tensor != kNoId && graph.tensors[vertex.tensor].shape == Shape{0};
}

}  // namespace

Vertex stand_in(std::string reason) {
  return {.value = std::move(reason), .type_name = std::string(kStandInType)};
}

void ForeignSource::find_stand_ins() {
  const auto is_suspect = [&](const Vertex& vertex) {
    return vertex.type_name == kStandInType || could_be_placeholder(graph_, vertex);
  };
  if (std::ranges::none_of(graph_.vertices, is_suspect)) return;
  for (const KeyEntry& entry : walk_keys(graph_)) {
    Vertex& vertex = graph_.vertices[entry.vertex];
    if (could_be_placeholder(graph_, vertex) && entry.key.ends_with(".weight")) {
      vertex = stand_in(
          "it is an empty placeholder, as DeepSpeed's ZeRO-3 leaves of a parameter that it has "
          "partitioned. The weights are in the engine's own checkpoint. Pass its directory");
    }
    if (vertex.type_name == kStandInType) stand_ins_[entry.key] = vertex.value.as_string();
  }
}

void ForeignSource::finish_opening(std::string producer) {
  if (graph_.vertices.size() > kMaxVertices)
    throw UnsupportedError(formatted("{} holds more than {} things", quote(path_), kMaxVertices));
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
  std::vector<VertexId> new_vertices(graph.vertices.size(), kNoId);
  std::vector<TensorId> new_tensors(graph.tensors.size(), kNoId);
  std::vector<TensorId> former;
  const auto keep = [&](VertexId id) {
    if (new_vertices[id] != kNoId) return new_vertices[id];
    if (TensorId& tensor = graph.vertices[id].tensor; tensor != kNoId) {
      if (new_tensors[tensor] == kNoId) {
        new_tensors[tensor] = kept.add_tensor(std::move(graph.tensors[tensor]));
        former.push_back(tensor);
      }
      tensor = new_tensors[tensor];
    }
    return new_vertices[id] = kept.add(std::move(graph.vertices[id]));
  };
  for (VertexId id = keep(kRoot); id < kept.vertices.size(); ++id) {
    std::vector<Edge> edges = std::move(kept.vertices[id].children);
    for (Edge& edge : edges) edge.child = keep(edge.child);
    kept.vertices[id].children = std::move(edges);
  }
  graph = std::move(kept);
  return former;
}

}  // namespace torchcairn
