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

bool was_found_to_differ(const Vertex& vertex) {
  constexpr std::array kTypes = {kVaryingType, kBuffersType, kPartsType, kGeneratorsType};
  return vertex.kind == VertexKind::kPerRank && std::ranges::count(kTypes, vertex.type_name) > 0;
}

// The vertices from `top` down, but none below a vertex that `enters` refuses.
std::vector<VertexId> vertices_from(const Graph& graph, VertexId top,
                                    const std::function<bool(const Vertex&)>& enters = {}) {
  std::vector<VertexId> found = {top};
  std::unordered_set<VertexId> seen = {top};
  for (size_t next = 0; next < found.size(); ++next) {
    const Vertex& vertex = graph.vertices[found[next]];
    if (enters && !enters(vertex)) continue;
    for (const Edge& edge : vertex.children) {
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
  VertexId of(VertexId id, size_t depth = 0) {
    if (graph_.vertices[id].children.empty() || depth > kMaxGraphDepth) return id;
    if (const auto [known, is_new] = copies_.emplace(id, id); !is_new) return known->second;
    if (was_found_to_differ(graph_.vertices[id])) {
      const VertexId own = graph_.vertices[id].child(rank_);
      return copies_[id] = own == kNoId ? id : of(own, depth + 1);
    }
    Vertex copy = graph_.vertices[id];
    bool differs = false;
    for (Edge& edge : copy.children) {
      const VertexId shared = std::exchange(edge.child, of(edge.child, depth + 1));
      differs |= shared != edge.child;
    }
    return differs ? copies_[id] = graph_.add(std::move(copy)) : id;
  }

 private:
  Graph& graph_;
  std::string rank_;
  std::unordered_map<VertexId, VertexId> copies_;
};

std::optional<CommonGraph::Reduction> reduction_named(std::string_view name) {
  constexpr auto kNames = std::to_array<std::string_view>({"sum", "mean", "min", "max"});
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<CommonGraph::Reduction>(found - kNames.begin());
}

std::optional<Vertex> joined_lists(const Graph& graph, const Vertex& counts) {
  Vertex list{.kind = VertexKind::kList};
  for (const Edge& rank : counts.children) {
    if (graph.vertices[rank.child].kind != VertexKind::kList) return std::nullopt;
    for (const Edge& item : graph.vertices[rank.child].children)
      list.children.push_back({std::to_string(list.children.size()), item.child, true});
  }
  return list;
}

std::optional<Vertex> reduced_tensor(CommonGraph& common, const Vertex& counts,
                                     CommonGraph::Reduction reduction) {
  constexpr std::array kReducible = {DType::kInt32, DType::kInt64, DType::kFloat32,
                                     DType::kFloat64};
  Graph& graph = common.graph;
  CommonGraph::Merged merged{reduction, {}};
  for (const Edge& rank : counts.children)
    merged.sources.push_back(graph.vertices[rank.child].tensor);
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
  return Vertex{.kind = VertexKind::kTensor, .tensor = tensor};
}

// Nothing if they stay per-rank.
std::optional<Vertex> merged_counts(CommonGraph& common, const Vertex& counts) {
  const std::string_view how = std::string_view(counts.type_name).substr(kMergedType.size());
  if (counts.children.size() == 1) return common.graph.vertices[counts.children[0].child];
  if (how == "cat") return joined_lists(common.graph, counts);
  const auto reduction = reduction_named(how);
  return reduction ? reduced_tensor(common, counts, *reduction) : std::nullopt;
}

}  // namespace

void split_by_rank(Graph& graph, const RankDifference& difference, int world_size) {
  const VertexId moved = graph.add(graph.vertices[difference.place]);
  std::map<int, VertexId> by_rank;
  for (const Variant& variant : difference.variants) {
    const VertexId vertex = variant.vertex == difference.place ? moved : variant.vertex;
    for (const int rank : variant.ranks) {
      if (by_rank.emplace(rank, vertex).first->second == vertex) continue;
      const std::vector<KeyEntry> entries = walk_keys(graph, {.choose_rank = common_rank});
      const auto entry = std::ranges::find(entries, difference.place, &KeyEntry::vertex);
      throw MismatchError(formatted(
          "{} is one object with another key on some ranks, but not on rank {}. Wrap what holds "
          "both keys in {}",
          entry == entries.end() ? "a part of the state" : key_text(entry->key), rank,
          per_rank_text()));
    }
  }
  const VertexId first = by_rank.begin()->second;
  if (std::ranges::all_of(by_rank, [&](const auto& each) { return each.second == first; })) {
    graph.vertices[difference.place] = graph.vertices[first];
    return;
  }
  graph.vertices[difference.place] = {
      .kind = VertexKind::kPerRank, .value = world_size, .type_name = std::string(difference.type)};
  for (const auto& [rank, vertex] : by_rank)
    graph.link(difference.place, static_cast<size_t>(rank), vertex);
  if (difference.type == kPartsType) graph.link(difference.place, std::string(kUnionName), moved);
}

void split_wholes(Graph& graph, std::span<const VertexId> wholes) {
  for (const VertexId whole : wholes) {
    const std::vector<VertexId> outermost =
        vertices_from(graph, whole, std::not_fn(was_found_to_differ));
    Vertex split{.kind = VertexKind::kPerRank};
    std::set<int64_t> ranks;
    for (const VertexId id : outermost) {
      const Vertex& vertex = graph.vertices[id];
      if (!was_found_to_differ(vertex)) continue;
      const bool is_like_others = split.type_name.empty() || split.type_name == vertex.type_name;
      split.type_name = is_like_others && vertex.type_name != kPartsType
                            ? vertex.type_name
                            : std::string(kVaryingType);
      split.value = vertex.value;
      for (const Edge& edge : vertex.children) {
        if (edge.is_integer) ranks.insert(parse_int(edge.name).value_or(0));
      }
    }
    if (ranks.empty()) continue;
    for (const int64_t rank : ranks) {
      const std::string name = std::to_string(rank);
      if (const VertexId own = OwnCopies(graph, name).of(whole); own != whole)
        split.children.push_back({name, own, true});
    }
    graph.vertices[whole] = std::move(split);
  }
}

std::vector<TensorId> tensors_from(const Graph& graph, VertexId top) {
  std::vector<TensorId> tensors;
  for (const VertexId id : vertices_from(graph, top)) {
    if (graph.vertices[id].tensor != kNoId) tensors.push_back(graph.vertices[id].tensor);
  }
  return tensors;
}

bool is_unitable(const Graph& graph, VertexId all, std::span<const VertexId> variants) {
  std::unordered_map<std::string_view, size_t> counts;
  for (const VertexId variant : variants) {
    for (const Edge& edge : graph.vertices[variant].children) ++counts[edge.name];
  }
  bool has_partial_keys = false;
  for (const Edge& edge : graph.vertices[all].children) {
    if (counts[edge.name] >= variants.size()) continue;
    has_partial_keys = true;
    if (!tensors_from(graph, edge.child).empty()) return true;
  }
  return !has_partial_keys;
}

VertexId common_rank(const std::string& /*key*/, const Vertex& vertex) {
  if (vertex.type_name == kPartsType) return vertex.child(kUnionName);
  const bool is_lowest =
      vertex.type_name == kBuffersType || vertex.type_name.starts_with(kMergedType);
  return is_lowest && !vertex.children.empty() ? vertex.children[0].child : kEveryRank;
}

std::optional<CommonGraph> common_graph(const Graph& stored) {
  const auto is_settled_here = [](const Vertex& vertex) {
    return vertex.kind == VertexKind::kPerRank && !vertex.children.empty() &&
           (vertex.type_name == kVaryingType || common_rank("", vertex) != kEveryRank);
  };
  std::vector<VertexId> places;
  for (VertexId id = 0; id < stored.vertices.size(); ++id) {
    if (is_settled_here(stored.vertices[id])) places.push_back(id);
  }
  if (places.empty()) return std::nullopt;

  CommonGraph common{stored};
  std::vector<Vertex>& vertices = common.graph.vertices;
  // What stays by rank shows each rank's own all the way down.
  std::map<std::string, OwnCopies> copies;
  for (const VertexId place : places) {
    if (stored.vertices[place].type_name != kVaryingType) continue;
    std::vector<Edge> edges = stored.vertices[place].children;
    for (Edge& edge : edges)
      edge.child =
          copies.try_emplace(edge.name, common.graph, edge.name).first->second.of(edge.child);
    vertices[place].children = std::move(edges);
  }
  for (const VertexId place : places) {
    for (size_t depth = 0; depth < kMaxGraphDepth && is_settled_here(vertices[place]); ++depth) {
      const Vertex vertex = vertices[place];
      const VertexId chosen = common_rank("", vertex);
      if (chosen == kEveryRank || chosen == kNoId) break;
      std::optional<Vertex> settled = vertex.type_name.starts_with(kMergedType)
                                          ? merged_counts(common, vertex)
                                          : vertices[chosen];
      if (!settled) break;
      vertices[place] = std::move(*settled);
    }
  }
  return common;
}

void check_is_one_model(const Graph& part, std::string_view key) {
  const auto enters = [](const Vertex& vertex) { return !vertex.is_annex(); };
  for (const KeyEntry& entry : walk_keys(part, {.enters = enters})) {
    const Vertex& vertex = part.vertices[entry.vertex];
    if (vertex.kind != VertexKind::kPerRank) continue;
    throw MismatchError(formatted(
        "{} differed between the {} ranks that saved it, so the weights make no one model. Exclude "
        "it, or take rank 0's: restore into {} in one process, and save "
        "that model",
        key_text(join_keys(key, entry.key)), vertex.value.to_string(),
        spelt("PerRank(model, resize='wrap')", "per_rank(model, Resize::kWrap)")));
  }
}

}  // namespace torchcairn
