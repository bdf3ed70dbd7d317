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
  // Pairs of a rank's own vertex and the union's.
  using VertexLinks = std::vector<std::pair<VertexId, VertexId>>;

  struct Result {
    Graph graph;
    std::vector<RankDifference> differences;  // In the order in which to split them.
    std::vector<VertexId> wholes;             // Generators and composite tensors.
    std::vector<std::string_view> types;  // For each vertex, the type that it gets if it differs.
    std::map<VertexId, std::vector<Stage>> stages;  // By optimizer.
  };

  explicit GraphUnion(int world_size) : world_size_(world_size) {}

  // In order of rank. Says what the leaves that the rank's root reaches have become. A tensor that
  // is both inside and outside per-rank state becomes two. `is_shard` goes by tensor, and shards of
  // tensors that are not alike are a MismatchError.
  VertexLinks add(const Graph& local, int rank, const std::vector<bool>& is_shard = {});

  Graph& graph() { return graph_; }

  // Tensors that any rank ties have one id.
  Result finish();

  // For messages. It works after finish() too.
  std::string key_of(VertexId id) const;

 private:
  class Addition;

  struct Facts {
    VertexId parent = kNoId;
    std::string name;
    std::vector<int> ranks{};
    std::string_view type = kVaryingType;
    bool is_in_object = false;
    bool is_shard = false;
  };

  VertexId find_child(VertexId parent, const Edge& edge, size_t likely_position);
  TensorId tie_root(TensorId tensor) const;
  void merge_tied_tensors();
  void drop_absences();
  std::vector<RankDifference> list_differences();

  int world_size_;
  Graph graph_;
  std::vector<Facts> facts_;  // Parallel to the vertices.
  std::vector<VertexId> wholes_;
  std::map<VertexId, std::vector<Stage>> stages_;
  std::vector<TensorId> tied_to_;
  // By place: the further vertices that are of another kind or shape than the first.
  std::map<VertexId, std::vector<VertexId>> alternatives_;
  // By container: each list of children that a rank has, if there are several.
  std::map<VertexId, std::vector<Variant>> arrangements_;
  // Built only for vertices whose children come in different orders.
  std::unordered_map<VertexId, std::unordered_map<std::string, VertexId>> children_by_name_;
};

}  // namespace torchcairn
