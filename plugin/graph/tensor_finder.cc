#include "graph/tensor_finder.h"

#include "base/limits.h"
#include "graph/keys.h"

namespace torchcairn {
namespace {

// Only follows the edges whose names start the key, which is quicker than a walk over all keys.
TensorId tensor_below(const Graph& graph, VertexId id, std::string_view key, size_t& steps_left) {
  for (const Edge& edge : graph.vertices[id].children) {
    if (edge.name.empty() || !is_under(key, edge.name) || steps_left == 0) continue;
    --steps_left;
    const TensorId found =
        key.size() == edge.name.size()
            ? graph.vertices[edge.child].tensor
            : tensor_below(graph, edge.child, relative_key(key, edge.name), steps_left);
    if (found != kNoId) return found;
  }
  return kNoId;
}

}  // namespace

TensorId TensorFinder::find(const Graph& graph, const std::string& key) {
  constexpr size_t kMostSearches = 32;
  if (const auto known = known_.find(key); known != known_.end()) return known->second;
  if (knows_all_) return kNoId;
  size_t steps_left = kMaxGraphDepth;
  if (known_.size() < kMostSearches) {
    const TensorId found = tensor_below(graph, kRoot, key, steps_left);
    if (found != kNoId) return known_[key] = found;
  }
  for (const KeyEntry& entry : walk_keys(graph)) {
    if (const TensorId tensor = graph.vertices[entry.vertex].tensor; tensor != kNoId)
      known_.emplace(entry.key, tensor);
  }
  knows_all_ = true;
  return find(graph, key);
}

}  // namespace torchcairn
