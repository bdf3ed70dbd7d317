// What differs between ranks is stored for each rank, below a kPerRank vertex. The vertex's type
// name says what a reader does who is not one of the saving ranks.
//
//   none, kShardsType   the program has asked for it to be per-rank
//   kGeneratorsType     a new rank keeps its live generator
//   kBuffersType        the lowest rank's stands for all
//   kPartsType          the ranks had other keys, and the child kUnionName has them all
//   kMergedType + how   counts that a reduction such as "sum" makes one
//   kVaryingType        anything else, which only its own rank can take
#pragma once

#include <span>

#include "graph/keys.h"

namespace torchcairn {

constexpr std::string_view kBuffersType = "torchcairn.buffers";
constexpr std::string_view kPartsType = "torchcairn.parts";
constexpr std::string_view kMergedType = "torchcairn.merged ";
constexpr std::string_view kUnionName = "all";

// The vertex that some ranks have at one place.
struct Variant {
  VertexId vertex;
  std::vector<int> ranks;
};

// A place at which the ranks differ. A variant may be the place's own vertex.
struct RankDifference {
  VertexId place;
  std::string_view type;
  std::vector<Variant> variants;
};

// Puts a kPerRank vertex in the place, or the variant itself if there is only one. Throws
// MismatchError if one rank has two of the variants.
void split_by_rank(Graph& graph, const RankDifference& difference, int world_size);

// Makes each of `wholes` per-rank itself if something in it is, for objects that have a meaning
// only with all their parts.
void split_wholes(Graph& graph, std::span<const VertexId> wholes);

std::vector<TensorId> tensors_from(const Graph& graph, VertexId top);

// Whether the keys that only some variants of a kPartsType have lead to tensors, as between the
// stages of a pipeline, or there are no such keys.
bool is_unitable(const Graph& graph, VertexId all, std::span<const VertexId> variants);

// For WalkOptions::choose_rank: the child that stands for all ranks, or else kEveryRank. Counts
// are the lowest rank's.
VertexId common_rank(const std::string& key, const Vertex& vertex);

// What a reader sees who is none of the ranks. Tensors keep their ids.
struct CommonGraph {
  enum class Reduction : uint8_t { kSum, kMean, kMin, kMax };
  struct Merged {
    Reduction reduction = Reduction::kSum;
    std::vector<TensorId> sources;
  };

  Graph graph;
  std::map<TensorId, Merged> merged{};  // Its further tensors, which have to be computed.
};

// Nothing if that is `stored` itself.
std::optional<CommonGraph> common_graph(const Graph& stored);

// For a reader of the weights under `key`, which are `part`. Throws MismatchError if any is still
// per-rank.
void check_is_one_model(const Graph& part, std::string_view key);

}  // namespace torchcairn
