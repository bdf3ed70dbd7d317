#include "save/rank_contents.h"

#include <algorithm>

#include "engine/checksum.h"

namespace torchcairn {
namespace {

struct Holder {
  int rank = 0;
  uint32_t holding = 0;
  uint64_t checksum = 0;
};

// Of one vertex, by box and in order of rank.
using Holders = std::map<uint32_t, std::vector<Holder>>;

// A whole tensor as some ranks had it: the nth holder of each box. On a mesh, those are the ranks
// that compute with each other.
struct Version {
  std::vector<std::pair<uint32_t, Holder>> boxes;
  std::vector<uint64_t> checksums;
  std::vector<int> ranks;
};

std::vector<Version> versions_among(const Holders& holders) {
  std::vector<Version> versions;
  for (size_t n = 0;; ++n) {
    Version version;
    for (const auto& [box, all] : holders) {
      const Holder& holder = all[std::min(n, all.size() - 1)];
      version.boxes.emplace_back(box, holder);
      version.checksums.push_back(holder.checksum);
      if (n < all.size()) version.ranks.push_back(holder.rank);
    }
    if (version.ranks.empty()) return versions;
    versions.push_back(std::move(version));
  }
}

}  // namespace

// The weights of a box's holders add up to zero, and so do their weighted checksums if all agree.
std::optional<std::vector<std::vector<Check>>> RankContents::checks(Moment moment) const {
  std::vector<uint64_t> holders(outline.boxes.size());
  for (int rank = 0; rank < outline.world_size; ++rank) {
    for (const Replica& replica : share_of(rank).replicas.at(moment)) ++holders[replica.box];
  }
  if (std::ranges::all_of(holders, std::logical_not())) return std::nullopt;
  std::vector<std::vector<Check>> checks(outline.world_size);
  for (int rank = 0; rank < outline.world_size; ++rank) {
    for (const Replica& replica : share_of(rank).replicas.at(moment)) {
      const uint64_t times = 1 - std::exchange(holders[replica.box], 0);
      checks[rank].push_back({replica.holding, times * (scrambled(replica.box) | 1U)});
    }
  }
  return checks;
}

void RankContents::add_value(Graph& graph, VertexId vertex, int rank, const Value& value) {
  Value& first = graph.vertices[vertex].value;
  if (outline.world_size == 1) {
    first = value;
    return;
  }
  Values& known = values_[vertex];
  if (known.ranks_of_first.empty()) first = value;
  // Comparing with all others would take time in the square of the number of ranks.
  if (value == first) {
    known.ranks_of_first.push_back(rank);
  } else if (!known.others.empty() && known.others.back().first == value) {
    known.others.back().second.push_back(rank);
  } else {
    known.others.push_back({value, {rank}});
  }
}

std::vector<Orders> RankContents::split_replicas(
    Graph& graph, Moment moment, const std::vector<std::vector<uint64_t>>& checksums,
    const std::function<void(const RankDifference&)>& on_difference) {
  const auto for_each_replica = [&](const auto& visit) {
    for (int rank = 0; rank < outline.world_size; ++rank) {
      const std::vector<Replica>& replicas = share_of(rank).replicas.at(moment);
      for (size_t i = 0; i < replicas.size(); ++i)
        visit(replicas[i], Holder{rank, replicas[i].holding, checksums.at(rank).at(i)});
    }
  };
  std::vector<std::optional<uint64_t>> first_checksums(outline.boxes.size());
  std::set<TensorId> differing;
  for_each_replica([&](const Replica& replica, const Holder& holder) {
    std::optional<uint64_t>& first = first_checksums[replica.box];
    if (!first) first = holder.checksum;
    if (first != holder.checksum) differing.insert(graph.vertices[replica.vertex].tensor);
  });
  std::map<VertexId, Holders> holders;
  for_each_replica([&](const Replica& replica, const Holder& holder) {
    if (differing.contains(graph.vertices[replica.vertex].tensor))
      holders[replica.vertex][replica.box].push_back(holder);
  });

  std::vector<Orders> orders(outline.world_size,
                             {.replaced = {differing.begin(), differing.end()}});
  // Vertices that were tied stay so on the ranks whose contents are equal.
  std::map<TensorId, std::map<std::vector<uint64_t>, TensorId>> stored;
  const auto tensor_for = [&](TensorId planned, const Version& version) {
    const TensorSpec spec = graph.tensors[planned];
    const auto [known, is_new] = stored[planned].try_emplace(version.checksums, planned);
    if (!is_new) return known->second;
    if (stored[planned].size() > 1) known->second = graph.add_tensor(spec);
    for (const auto& [box, holder] : version.boxes) {
      orders[holder.rank].duties.push_back(
          {holder.holding, known->second, spec.stored_dtype, outline.boxes[box]});
    }
    return known->second;
  };
  for (const auto& [vertex, of_vertex] : holders) {
    RankDifference difference{vertex, outline.types[vertex], {}};
    Vertex copy = graph.vertices[vertex];
    std::map<TensorId, VertexId> vertices;
    for (Version& version : versions_among(of_vertex)) {
      copy.tensor = tensor_for(graph.vertices[vertex].tensor, version);
      if (!vertices.contains(copy.tensor)) vertices[copy.tensor] = graph.add(copy);
      difference.variants.push_back({vertices[copy.tensor], std::move(version.ranks)});
    }
    if (vertices.size() > 1) on_difference(difference);
    tensors_.push_back(std::move(difference));
  }
  return orders;
}

void RankContents::split(Graph& graph) {
  std::erase_if(values_, [](const auto& each) { return each.second.others.empty(); });
  if (values_.empty() && tensors_.empty() && outline.differences.empty() && outline.stages.empty())
    return;
  unsplit_ = graph.vertices;
  for (auto& [vertex, values] : values_) {
    RankDifference difference{
        vertex, outline.types[vertex], {{vertex, std::move(values.ranks_of_first)}}};
    for (auto& [value, ranks] : values.others) {
      const VertexId own =
          graph.add({.value = std::move(value), .type_name = graph.vertices[vertex].type_name});
      difference.variants.push_back({own, std::move(ranks)});
    }
    split_by_rank(graph, difference, outline.world_size);
  }
  for (const auto* differences : {&tensors_, &outline.differences}) {
    for (const RankDifference& difference : *differences)
      split_by_rank(graph, difference, outline.world_size);
  }
  split_wholes(graph, outline.wholes);
  for (const auto& [optimizer, stages] : outline.stages)
    list_groups_of_stages(graph, optimizer, stages, outline.world_size);
}

void RankContents::forget(Graph& graph) {
  if (!unsplit_.empty()) graph.vertices = std::exchange(unsplit_, {});
  graph.vertices.resize(outline.types.size());
  graph.tensors.resize(outline.tensor_count);
  values_.clear();
  tensors_.clear();
}

}  // namespace torchcairn
