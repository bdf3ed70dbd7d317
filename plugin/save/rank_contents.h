// Rank 0's record of where the contents of the ranks' states differ. A plan takes all ranks to
// agree, and so depends on outlines alone. Each save then amends its own copy of the graph.
#pragma once

#include "format/records.h"
#include "graph/graph_union.h"

namespace torchcairn {

class RankContents {
 public:
  // A rank's holding of a tensor of which some box has several holders.
  struct Replica {
    VertexId vertex = kNoId;
    uint32_t holding = 0;
    uint32_t box = 0;  // A position among the boxes.

    auto operator<=>(const Replica&) const = default;
  };
  // What a rank adds to each save. Most ranks have the same as others.
  struct Share {
    GraphUnion::VertexLinks values;  // From places among the rank's plain values.
    std::array<std::vector<Replica>, kMoments> replicas;

    auto operator<=>(const Share&) const = default;
  };
  // What holds for every save that follows the plan.
  struct Outline {
    int world_size = 1;
    size_t tensor_count = 0;
    std::vector<Share> shares{};
    std::vector<uint32_t> share_of_rank{};
    std::vector<Box> boxes{};
    std::vector<RankDifference> differences{};  // These four are as in GraphUnion::Result.
    std::vector<VertexId> wholes{};
    std::vector<std::string_view> types{};
    std::map<VertexId, std::vector<Stage>> stages{};
  };

  Outline outline;

  const Share& share_of(int rank) const { return outline.shares[outline.share_of_rank.at(rank)]; }

  // For each rank, what it has to compare. Nothing if no rank has anything.
  std::optional<std::vector<std::vector<Check>>> checks(Moment moment) const;

  // In order of rank. The first that has the vertex gives it its value.
  void add_value(Graph& graph, VertexId vertex, int rank, const Value& value);

  // Takes the checksums of each rank's checks, and gives what differs tensors of its own. Returns
  // what each rank now writes of those. `on_difference` hears of each such vertex, and may throw.
  std::vector<Orders> split_replicas(
      Graph& graph, Moment moment, const std::vector<std::vector<uint64_t>>& checksums,
      const std::function<void(const RankDifference&)>& on_difference);

  // Turns the plan's graph into that of this save, and back.
  void split(Graph& graph);
  void forget(Graph& graph);

 private:
  struct Values {
    std::vector<int> ranks_of_first;
    std::vector<std::pair<Value, std::vector<int>>> others;
  };

  std::map<VertexId, Values> values_;
  std::vector<RankDifference> tensors_;
  std::vector<Vertex> unsplit_;  // Empty unless split() has changed the graph.
};

}  // namespace torchcairn
