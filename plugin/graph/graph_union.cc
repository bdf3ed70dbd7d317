#include "graph/graph_union.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "graph/keys.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

std::string typed_name(const Edge& edge) { return (edge.is_integer ? "#" : "'") + edge.name; }

// The entries of `known`, then those of `more` that it lacks. A dict's entries are two items wide.
Value unite(const Value& known, const Value& more) {
  if (known == more || more.kind() != Value::Kind::kList) return known;
  if (known.kind() != Value::Kind::kList) return more;
  const size_t width = known.is_dict() ? 2 : 1;
  Value::List items = known.as_list();
  std::set<std::string> names;
  for (size_t i = 0; i < items.size(); i += width) names.insert(items[i].to_string());
  const Value::List& extra = more.as_list();
  for (size_t i = 0; i + width <= extra.size(); i += width) {
    if (!names.insert(extra[i].to_string()).second) continue;
    for (size_t part = 0; part < width; ++part) items.push_back(extra[i + part]);
  }
  return Value::list(std::move(items)).with_type(known.type());
}

}  // namespace

// Walks one rank's graph beside the union.
class GraphUnion::Addition {
 public:
  Addition(GraphUnion& whole, const Graph& local, int rank, const Digests& generators)
      : whole_(whole), graph_(whole.graph_), local_(local), generators_(generators), rank_(rank) {
    for (auto& nodes : merged_node_) nodes.assign(local.nodes.size(), kNoId);
    for (auto& tensors : merged_tensor_) tensors.assign(local.tensors.size(), kNoId);
  }

  std::vector<TensorLink> run() && {
    if (graph_.nodes.empty()) {
      copy(kRoot, false, kNoId);
    } else {
      combine({kRoot, kRoot, false});
    }
    for (size_t next = 0; next < queue_.size(); ++next) add_children(queue_[next]);
    whole_.is_irregular_ |= !other_pairs_.empty();
    whole_.last_merged_nodes_ = std::move(merged_node_);
    return std::move(links_);
  }

 private:
  struct Pair {
    NodeId local;
    NodeId merged;
    bool per_rank;
    bool may_vary = false;      // Nobody asked for it to be saved, so nobody could tag it PerRank.
    bool is_in_object = false;  // In the state of one, which is rarely meant to be a union.
  };

  void add_children(Pair pair) {
    const Node& node = local_.nodes[pair.local];
    const bool is_per_rank = node.kind == NodeKind::kPerRank;
    const bool per_rank = pair.per_rank || is_per_rank;
    const bool was_empty = graph_.nodes[pair.merged].children.empty();
    for (size_t position = 0; position < node.children.size(); ++position) {
      Edge edge = node.children[position];
      if (is_per_rank && node.value.is_none()) edge = {std::to_string(rank_), edge.child, true};
      const NodeId known = was_empty ? kNoId : whole_.find_child(pair.merged, edge, position);
      if (known != kNoId) {
        const bool may_vary = pair.may_vary || node.is_optional_annex() || node.has_as_extra(edge);
        combine({edge.child, known, per_rank, may_vary, pair.is_in_object});
        continue;
      }
      edge.child = copy(edge.child, per_rank, pair.merged);
      graph_.nodes[pair.merged].children.push_back(std::move(edge));
    }
  }

  NodeId copy(NodeId id, bool per_rank, NodeId parent) {
    NodeId& merged = merged_node_.at(per_rank)[id];
    if (merged != kNoId) return merged;
    const Node& node = local_.nodes[id];
    merged = graph_.add({.kind = node.kind, .value = node.value, .type_name = node.type_name});
    const size_t position = parent == kNoId ? 0 : graph_.nodes[parent].children.size();
    whole_.origins_.push_back({parent, static_cast<uint32_t>(position), rank_});
    if (generators_.contains(id)) whole_.generators_[merged] = generators_.at(id);
    // One that has a number of ranks comes from a checkpoint that is being converted.
    if (node.kind == NodeKind::kPerRank && node.value.is_none()) {
      graph_.nodes[merged].value = whole_.world_size_;
    }
    if (node.kind == NodeKind::kTensor) {
      TensorId& tensor = merged_tensor_.at(per_rank)[node.tensor];
      if (tensor == kNoId) {
        tensor = graph_.add_tensor(local_.tensors[node.tensor]);
        whole_.tied_to_.push_back(tensor);
        links_.push_back({node.tensor, tensor});
      }
      graph_.nodes[merged].tensor = tensor;
    }
    if (!node.children.empty()) queue_.push_back({id, merged, per_rank});
    return merged;
  }

  void combine(Pair pair) {
    NodeId& first = merged_node_.at(pair.per_rank)[pair.local];
    if (first == pair.merged) return;
    if (first == kNoId) {
      first = pair.merged;
    } else if (!other_pairs_.emplace(pair.local, pair.merged).second) {
      return;
    }
    const Node& node = local_.nodes[pair.local];
    Node& known = graph_.nodes[pair.merged];
    if (pair.may_vary && node.kind == NodeKind::kValue &&
        (known.type_name == kVaryingType ||
         (known.kind == NodeKind::kValue && known.value != node.value))) {
      add_varying(pair, kVaryingType);
      return;
    }
    if (is_another_generator(pair)) {
      add_varying(pair, kGeneratorsType);
      return;
    }
    if (node.kind != known.kind && !(node.is_mapping() && known.is_mapping())) fail(pair);
    if (node.kind == NodeKind::kTensor) {
      combine_tensors(pair, node.tensor, known.tensor);
    } else if (node.type_name == kParameterListType || node.kind == NodeKind::kModule ||
               node.kind == NodeKind::kObject) {
      known.value = unite(known.value, node.value);  // Pipeline stages each have some.
      if (node.kind == NodeKind::kObject) known.kind = node.kind;
    } else if ((node.kind == NodeKind::kValue || node.kind == NodeKind::kComposite) &&
               node.value != known.value) {
      fail(pair);
    }
    // Pipeline stages each have a part of a module and of its optimizer.
    pair.is_in_object = (pair.is_in_object || node.type_name.starts_with(kStateOfType)) &&
                        node.kind != NodeKind::kModule && node.kind != NodeKind::kOptimizer;
    if (pair.is_in_object && !pair.per_rank && node.kind != NodeKind::kPerRank)
      warn_if_united(pair);
    if (!node.children.empty()) queue_.push_back(pair);
  }

  void warn_if_united(Pair pair) {
    const std::vector<Edge>& own = local_.nodes[pair.local].children;
    const auto is_known = [&](const Edge& edge) {
      return whole_.find_child(pair.merged, edge, &edge - own.data()) != kNoId;
    };
    const bool is_alike = own.size() == graph_.nodes[pair.merged].children.size() &&
                          std::ranges::all_of(own, is_known);
    if (is_alike || std::exchange(whole_.has_warned_, true)) return;
    log_warning(
        formatted("{} has other keys on rank {} than on rank {}, and every rank will get all of "
                  "them back. If each has its own, wrap it in PerRank",
                  key_text(whole_.key_of(pair.merged)), rank_, whole_.origins_[pair.merged].rank));
  }

  bool is_another_generator(Pair pair) const {
    const auto own = generators_.find(pair.local);
    const auto known = whole_.generators_.find(pair.merged);
    return own != generators_.end() && known != whole_.generators_.end() &&
           (own->second != known->second || graph_.nodes[pair.merged].kind == NodeKind::kPerRank);
  }

  // Makes a node per-rank, as it turns out to be.
  void add_varying(Pair pair, std::string_view type) {
    whole_.is_irregular_ = true;
    if (graph_.nodes[pair.merged].kind != NodeKind::kPerRank) {
      Node per_rank{
          .kind = NodeKind::kPerRank, .value = whole_.world_size_, .type_name = std::string(type)};
      const NodeId common =
          graph_.add(std::exchange(graph_.nodes[pair.merged], std::move(per_rank)));
      whole_.origins_.push_back({pair.merged, 0, whole_.origins_[pair.merged].rank});
      for (int rank = 0; rank < rank_; ++rank)
        graph_.link(pair.merged, static_cast<size_t>(rank), common);
    }
    const NodeId own = copy(pair.local, true, pair.merged);
    graph_.link(pair.merged, static_cast<size_t>(rank_), own);
  }

  void combine_tensors(Pair pair, TensorId local, TensorId known) {
    const TensorSpec& spec = local_.tensors[local];
    if (spec.dtype != graph_.tensors[known].dtype || spec.shape != graph_.tensors[known].shape) {
      fail(pair);
    }
    TensorId& tensor = merged_tensor_.at(pair.per_rank)[local];
    if (tensor == kNoId) {
      tensor = known;
      links_.push_back({local, known});
    }
    const TensorId a = whole_.tie_root(tensor);
    const TensorId b = whole_.tie_root(known);
    whole_.tied_to_[std::max(a, b)] = std::min(a, b);
  }

  [[noreturn]] void fail(Pair pair) const {
    throw MismatchError(
        formatted("{} is {} on rank {} but {} on rank {}. If it is meant to differ between ranks, "
                  "wrap it in PerRank",
                  key_text(whole_.key_of(pair.merged)), graph_.describe(pair.merged),
                  whole_.origins_[pair.merged].rank, local_.describe(pair.local), rank_));
  }

  GraphUnion& whole_;
  Graph& graph_;
  const Graph& local_;
  const Digests& generators_;
  int rank_;
  std::vector<Pair> queue_;
  std::vector<TensorLink> links_;
  // Outside and inside per-rank state.
  std::array<std::vector<NodeId>, 2> merged_node_;
  std::array<std::vector<TensorId>, 2> merged_tensor_;
  std::set<std::pair<NodeId, NodeId>> other_pairs_;
};

std::vector<GraphUnion::TensorLink> GraphUnion::add(const Graph& local, int rank,
                                                    const Digests& generators) {
  if (graph_.nodes.empty()) graph_.nodes.reserve(local.nodes.size());
  return Addition(*this, local, rank, generators).run();
}

GraphUnion::NodeLinks GraphUnion::node_links(const std::function<bool(NodeId)>& is_chosen) const {
  NodeLinks links;
  for (NodeId id = 0; id < last_merged_nodes_[0].size(); ++id) {
    if (!is_chosen(id)) continue;
    for (const std::vector<NodeId>& merged : last_merged_nodes_) {
      if (merged[id] != kNoId) links.emplace_back(id, merged[id]);
    }
  }
  return links;
}

Graph GraphUnion::finish() {
  std::vector<TensorSpec> kept;
  kept.reserve(graph_.tensors.size());
  for (TensorId tensor = 0; tensor < graph_.tensors.size(); ++tensor) {
    const TensorId root = tie_root(tensor);
    final_ids_.push_back(root == tensor ? static_cast<TensorId>(kept.size()) : final_ids_[root]);
    if (root == tensor) kept.push_back(std::move(graph_.tensors[tensor]));
  }
  graph_.tensors = std::move(kept);
  for (Node& node : graph_.nodes) {
    if (node.tensor != kNoId) node.tensor = final_ids_[node.tensor];
  }
  return std::move(graph_);
}

NodeId GraphUnion::find_child(NodeId parent, const Edge& edge, size_t likely_position) {
  const std::vector<Edge>& children = graph_.nodes[parent].children;
  if (likely_position < children.size() && children[likely_position].name == edge.name &&
      children[likely_position].is_integer == edge.is_integer) {
    return children[likely_position].child;
  }
  auto& by_name = children_by_name_[parent];
  for (size_t i = by_name.size(); i < children.size(); ++i) {
    by_name.emplace(typed_name(children[i]), children[i].child);
  }
  const auto found = by_name.find(typed_name(edge));
  return found == by_name.end() ? kNoId : found->second;
}

std::string GraphUnion::key_of(NodeId id) const {
  std::string key;
  for (; origins_[id].parent != kNoId; id = origins_[id].parent) {
    key = join_keys(graph_.nodes[origins_[id].parent].children[origins_[id].edge].name, key);
  }
  return key;
}

TensorId GraphUnion::tie_root(TensorId tensor) const {
  while (tied_to_[tensor] != tensor) tensor = tied_to_[tensor];
  return tensor;
}

}  // namespace torchcairn
