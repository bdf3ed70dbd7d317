#include "graph/ranks.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "base/language.h"
#include "base/limits.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

bool was_found_to_differ(const Node& node) {
  constexpr std::array kTypes = {kVaryingType, kBuffersType, kPartsType, kGeneratorsType};
  return node.kind == NodeKind::kPerRank && std::ranges::count(kTypes, node.type_name) > 0;
}

// The nodes from `top` down, but none below a node that `enters` refuses.
std::vector<NodeId> nodes_from(const Graph& graph, NodeId top,
                               const std::function<bool(const Node&)>& enters = {}) {
  std::vector<NodeId> found = {top};
  std::unordered_set<NodeId> seen = {top};
  for (size_t next = 0; next < found.size(); ++next) {
    const Node& node = graph.nodes[found[next]];
    if (enters && !enters(node)) continue;
    for (const Edge& edge : node.children) {
      if (seen.insert(edge.child).second) found.push_back(edge.child);
    }
  }
  return found;
}

// Copies parts of a graph as one rank had them.
class OwnCopies {
 public:
  OwnCopies(Graph& graph, std::string rank) : graph_(graph), rank_(std::move(rank)) {}

  // `id` itself if nothing in it differs. What leads back to a container stays shared.
  NodeId of(NodeId id, size_t depth = 0) {
    if (graph_.nodes[id].children.empty() || depth > kMaxGraphDepth) return id;
    if (const auto [known, is_new] = copies_.emplace(id, id); !is_new) return known->second;
    if (was_found_to_differ(graph_.nodes[id])) {
      const NodeId own = graph_.nodes[id].child(rank_);
      return copies_[id] = own == kNoId ? id : of(own, depth + 1);
    }
    Node copy = graph_.nodes[id];
    bool differs = false;
    for (Edge& edge : copy.children) {
      const NodeId shared = std::exchange(edge.child, of(edge.child, depth + 1));
      differs |= shared != edge.child;
    }
    return differs ? copies_[id] = graph_.add(std::move(copy)) : id;
  }

 private:
  Graph& graph_;
  std::string rank_;
  std::unordered_map<NodeId, NodeId> copies_;
};

std::optional<CommonGraph::Reduction> reduction_named(std::string_view name) {
  constexpr auto kNames = std::to_array<std::string_view>({"sum", "mean", "min", "max"});
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<CommonGraph::Reduction>(found - kNames.begin());
}

std::optional<Node> joined_lists(const Graph& graph, const Node& counts) {
  Node list{.kind = NodeKind::kList};
  for (const Edge& rank : counts.children) {
    if (graph.nodes[rank.child].kind != NodeKind::kList) return std::nullopt;
    for (const Edge& item : graph.nodes[rank.child].children)
      list.children.push_back({std::to_string(list.children.size()), item.child, true});
  }
  return list;
}

std::optional<Node> reduced_tensor(CommonGraph& common, const Node& counts,
                                   CommonGraph::Reduction reduction) {
  constexpr std::array kReducible = {DType::kInt32, DType::kInt64, DType::kFloat32,
                                     DType::kFloat64};
  Graph& graph = common.graph;
  CommonGraph::Merged merged{reduction, {}};
  for (const Edge& rank : counts.children) merged.sources.push_back(graph.nodes[rank.child].tensor);
  if (std::ranges::count(merged.sources, kNoId) > 0) return std::nullopt;
  const TensorSpec first = graph.tensors[merged.sources[0]];
  const auto is_alike = [&](TensorId source) {
    const TensorSpec& spec = graph.tensors[source];
    return spec.shape == first.shape && spec.dtype == first.dtype &&
           spec.stored_dtype == first.dtype;
  };
  if (std::ranges::count(kReducible, first.dtype) == 0 ||
      !std::ranges::all_of(merged.sources, is_alike)) {
    return std::nullopt;
  }
  const TensorId tensor = graph.add_tensor(first);
  common.merged[tensor] = std::move(merged);
  return Node{.kind = NodeKind::kTensor, .tensor = tensor};
}

// Nothing if they stay per-rank.
std::optional<Node> merged_counts(CommonGraph& common, const Node& counts) {
  const std::string_view how = std::string_view(counts.type_name).substr(kMergedType.size());
  if (counts.children.size() == 1) return common.graph.nodes[counts.children[0].child];
  if (how == "cat") return joined_lists(common.graph, counts);
  const auto reduction = reduction_named(how);
  return reduction ? reduced_tensor(common, counts, *reduction) : std::nullopt;
}

}  // namespace

void split_by_rank(Graph& graph, const RankDifference& difference, int world_size) {
  const NodeId moved = graph.add(graph.nodes[difference.place]);
  std::map<int, NodeId> by_rank;
  for (const Variant& variant : difference.variants) {
    const NodeId node = variant.node == difference.place ? moved : variant.node;
    for (const int rank : variant.ranks) {
      if (by_rank.emplace(rank, node).first->second == node) continue;
      const std::vector<KeyEntry> entries = walk_keys(graph, {.choose_rank = common_rank});
      const auto entry = std::ranges::find(entries, difference.place, &KeyEntry::node);
      throw MismatchError(formatted(
          "{} is one object with another key on some ranks, but not on rank {}. Wrap what holds "
          "both keys in {}",
          entry == entries.end() ? "a part of the state" : key_text(entry->key), rank,
          per_rank_text()));
    }
  }
  const NodeId first = by_rank.begin()->second;
  if (std::ranges::all_of(by_rank, [&](const auto& each) { return each.second == first; })) {
    graph.nodes[difference.place] = graph.nodes[first];
    return;
  }
  graph.nodes[difference.place] = {
      .kind = NodeKind::kPerRank, .value = world_size, .type_name = std::string(difference.type)};
  for (const auto& [rank, node] : by_rank)
    graph.link(difference.place, static_cast<size_t>(rank), node);
  if (difference.type == kPartsType) graph.link(difference.place, std::string(kUnionName), moved);
}

void split_wholes(Graph& graph, std::span<const NodeId> wholes) {
  for (const NodeId whole : wholes) {
    const std::vector<NodeId> outermost =
        nodes_from(graph, whole, std::not_fn(was_found_to_differ));
    Node split{.kind = NodeKind::kPerRank};
    std::set<int64_t> ranks;
    for (const NodeId id : outermost) {
      const Node& node = graph.nodes[id];
      if (!was_found_to_differ(node)) continue;
      const bool is_like_others = split.type_name.empty() || split.type_name == node.type_name;
      split.type_name = is_like_others && node.type_name != kPartsType ? node.type_name
                                                                       : std::string(kVaryingType);
      split.value = node.value;
      for (const Edge& edge : node.children) {
        if (edge.is_integer) ranks.insert(parse_int(edge.name).value_or(0));
      }
    }
    if (ranks.empty()) continue;
    for (const int64_t rank : ranks) {
      const std::string name = std::to_string(rank);
      if (const NodeId own = OwnCopies(graph, name).of(whole); own != whole)
        split.children.push_back({name, own, true});
    }
    graph.nodes[whole] = std::move(split);
  }
}

std::vector<TensorId> tensors_from(const Graph& graph, NodeId top) {
  std::vector<TensorId> tensors;
  for (const NodeId id : nodes_from(graph, top)) {
    if (graph.nodes[id].tensor != kNoId) tensors.push_back(graph.nodes[id].tensor);
  }
  return tensors;
}

bool is_unitable(const Graph& graph, NodeId all, std::span<const NodeId> variants) {
  std::unordered_map<std::string_view, size_t> counts;
  for (const NodeId variant : variants) {
    for (const Edge& edge : graph.nodes[variant].children) ++counts[edge.name];
  }
  bool has_partial_keys = false;
  for (const Edge& edge : graph.nodes[all].children) {
    if (counts[edge.name] >= variants.size()) continue;
    has_partial_keys = true;
    if (!tensors_from(graph, edge.child).empty()) return true;
  }
  return !has_partial_keys;
}

NodeId common_rank(const std::string& /*key*/, const Node& node) {
  if (node.type_name == kPartsType) return node.child(kUnionName);
  const bool is_lowest = node.type_name == kBuffersType || node.type_name.starts_with(kMergedType);
  return is_lowest && !node.children.empty() ? node.children[0].child : kEveryRank;
}

std::optional<CommonGraph> common_graph(const Graph& stored) {
  const auto is_settled_here = [](const Node& node) {
    return node.kind == NodeKind::kPerRank && !node.children.empty() &&
           (node.type_name == kVaryingType || common_rank("", node) != kEveryRank);
  };
  std::vector<NodeId> places;
  for (NodeId id = 0; id < stored.nodes.size(); ++id) {
    if (is_settled_here(stored.nodes[id])) places.push_back(id);
  }
  if (places.empty()) return std::nullopt;

  CommonGraph common{stored};
  std::vector<Node>& nodes = common.graph.nodes;
  // What stays by rank shows each rank's own all the way down.
  std::map<std::string, OwnCopies> copies;
  for (const NodeId place : places) {
    if (stored.nodes[place].type_name != kVaryingType) continue;
    std::vector<Edge> edges = stored.nodes[place].children;
    for (Edge& edge : edges)
      edge.child =
          copies.try_emplace(edge.name, common.graph, edge.name).first->second.of(edge.child);
    nodes[place].children = std::move(edges);
  }
  for (const NodeId place : places) {
    for (size_t depth = 0; depth < kMaxGraphDepth && is_settled_here(nodes[place]); ++depth) {
      const Node node = nodes[place];
      const NodeId chosen = common_rank("", node);
      if (chosen == kEveryRank || chosen == kNoId) break;
      std::optional<Node> settled =
          node.type_name.starts_with(kMergedType) ? merged_counts(common, node) : nodes[chosen];
      if (!settled) break;
      nodes[place] = std::move(*settled);
    }
  }
  return common;
}

void check_is_one_model(const Graph& part, std::string_view key) {
  const auto enters = [](const Node& node) { return !node.is_annex(); };
  for (const KeyEntry& entry : walk_keys(part, {.enters = enters})) {
    const Node& node = part.nodes[entry.node];
    if (node.kind != NodeKind::kPerRank) continue;
    throw MismatchError(formatted(
        "{} differed between the {} ranks that saved it, so the weights make no one model. Exclude "
        "it, or take rank 0's: restore into {} in one process, and save "
        "that model",
        key_text(join_keys(key, entry.key)), node.value.to_string(),
        spelt("PerRank(model, resize='wrap')", "per_rank(model, Resize::kWrap)")));
  }
}

}  // namespace torchcairn
