// The stages of a pipeline each have an optimizer for their own parameters, under one key. Groups
// at the same position become one if their options agree, and are otherwise listed one after the
// other. So options follow their parameters into any other division of the layers.
#pragma once

#include <span>

#include "graph/keys.h"

namespace torchcairn {

// An optimizer as some ranks have it.
struct Stage {
  struct Group {
    Value parameters;
    std::vector<std::string> entries;  // By name.

    bool operator==(const Group&) const = default;
  };

  std::vector<Group> groups;
  std::vector<int> ranks;
};

// Notes the groups of `optimizer`, which is in the graph of that rank.
void add_stage(std::vector<Stage>& stages, const Graph& local, const Vertex& optimizer, int rank);

// Whether there are several, and each parameter has a key and is in one of them.
bool are_pipeline_stages(std::span<const Stage> stages);

// For an optimizer in the union of all ranks' graphs, in which what differs is per-rank by now. The
// value of its list of groups then has, for each rank, the positions of that rank's groups.
void list_groups_of_stages(Graph& graph, VertexId optimizer, std::span<const Stage> stages,
                           int world_size);

// From that value. On another number of ranks, they are those of the rank that a wrap would take.
std::optional<std::vector<size_t>> positions_of_own_groups(const Vertex& groups, int rank);

}  // namespace torchcairn
