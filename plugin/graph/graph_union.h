#pragma once

#include <unordered_map>

#include "graph/ranks.h"
#include "graph/stages.h"

namespace torchcairn {

// Builds the one graph of a checkpoint from the outlines of all ranks' graphs. It has every key
// that any rank has, as the lowest such rank has it. Where outlines differ, it notes who had what.
// Plain values and the bytes of tensors are not compared here.
class GraphUnion {
 public:
  // Pairs of a rank's own node and the union's.
  using NodeLinks = std::vector<std::pair<NodeId, NodeId>>;

  struct Result {
    Graph graph;
    std::vector<RankDifference> differences;  // In the order in which to split them.
    std::vector<NodeId> wholes;               // Generators and composite tensors.
    std::vector<std::string_view> types;      // For each node, the type that it gets if it differs.
    std::map<NodeId, std::vector<Stage>> stages;  // By optimizer.
  };

  explicit GraphUnion(int world_size) : world_size_(world_size) {}

  // In order of rank. Says what the leaves that the rank's root reaches have become. A tensor that
  // is both inside and outside per-rank state becomes two. `is_shard` goes by tensor, and shards of
  // tensors that are not alike are a MismatchError.
  NodeLinks add(const Graph& local, int rank, const std::vector<bool>& is_shard = {});

  Graph& graph() { return graph_; }

  // Tensors that any rank ties have one id.
  Result finish();

  // For messages. It works after finish() too.
  std::string key_of(NodeId id) const;

 private:
  class Addition;

  struct Facts {
    NodeId parent = kNoId;
    std::string name;
    std::vector<int> ranks{};
    std::string_view type = kVaryingType;
    bool is_in_object = false;
    bool is_shard = false;
  };

  NodeId find_child(NodeId parent, const Edge& edge, size_t likely_position);
  TensorId tie_root(TensorId tensor) const;
  void merge_tied_tensors();
  void drop_absences();
  std::vector<RankDifference> list_differences();

  int world_size_;
  Graph graph_;
  std::vector<Facts> facts_;  // Parallel to the nodes.
  std::vector<NodeId> wholes_;
  std::map<NodeId, std::vector<Stage>> stages_;
  std::vector<TensorId> tied_to_;
  // By place: the further nodes that are of another kind or shape than the first.
  std::map<NodeId, std::vector<NodeId>> alternatives_;
  // By container: each list of children that a rank has, if there are several.
  std::map<NodeId, std::vector<Variant>> arrangements_;
  // Built only for nodes whose children come in different orders.
  std::unordered_map<NodeId, std::unordered_map<std::string, NodeId>> children_by_name_;
};

}  // namespace torchcairn
