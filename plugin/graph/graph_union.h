#pragma once

#include <array>
#include <functional>
#include <map>
#include <unordered_map>

#include "graph/graph.h"

namespace torchcairn {

// Builds the one graph of a checkpoint from the graphs of all ranks. What several ranks hold under
// one key must agree, unless it is per-rank. Generators that differ become per-rank.
class GraphUnion {
 public:
  struct TensorLink {
    TensorId local;
    TensorId merged;  // Provisional: see final_id().
  };

  using Digests = std::map<NodeId, std::string>;

  explicit GraphUnion(int world_size) : world_size_(world_size) {}

  // Says what each tensor that the rank's root reaches has become. One that is both inside and
  // outside per-rank state becomes two. Throws MismatchError, naming the key and the ranks.
  std::vector<TensorLink> add(const Graph& local, int rank, const Digests& generators = {});

  // The nodes that the last rank's have become, as pairs of its own and the union's, in the order
  // of its own. Only those that are chosen.
  using NodeLinks = std::vector<std::pair<NodeId, NodeId>>;
  NodeLinks node_links(const std::function<bool(NodeId)>& is_chosen) const;
  // Whether its shape has come to depend on the ranks' values, or a node of theirs has become
  // more than node_links() says.
  bool is_irregular() const { return is_irregular_; }

  Graph finish();

  // After finish(). Tensors that any rank ties have one id.
  TensorId final_id(TensorId merged) const { return final_ids_[merged]; }

 private:
  class Addition;

  struct Origin {
    NodeId parent;
    uint32_t edge;
    int rank;
  };

  NodeId find_child(NodeId parent, const Edge& edge, size_t likely_position);
  std::string key_of(NodeId id) const;
  TensorId tie_root(TensorId tensor) const;

  int world_size_;
  bool has_warned_ = false;
  bool is_irregular_ = false;
  std::array<std::vector<NodeId>, 2> last_merged_nodes_;
  Graph graph_;
  std::vector<Origin> origins_;
  Digests generators_;
  std::vector<TensorId> tied_to_;
  std::vector<TensorId> final_ids_;
  // Built only for nodes whose children come in different orders.
  std::unordered_map<NodeId, std::unordered_map<std::string, NodeId>> children_by_name_;
};

}  // namespace torchcairn
