#include "match/rank_choice.h"

#include <algorithm>
#include <unordered_set>

#include "base/language.h"
#include "base/text.h"
#include "graph/fit.h"

namespace torchcairn {
namespace {

std::string resize_advice() {
  return formatted("{} to leave it as it is, or {} to reuse the saved ranks in turn",
                   spelt("resize='keep'", "Resize::kKeep"),
                   spelt("resize='wrap'", "Resize::kWrap"));
}

std::vector<VertexId> variants_of(const Vertex& parts) {
  std::set<VertexId> variants;
  for (const Edge& edge : parts.children) {
    if (edge.is_integer) variants.insert(edge.child);
  }
  return {variants.begin(), variants.end()};
}

}  // namespace

VertexId RankChoice::choose_live(const std::string& key, const Vertex& vertex) {
  live_per_rank_[key] = &vertex;
  return vertex.children.empty() ? kNoId : vertex.children[0].child;
}

VertexId RankChoice::choose_saved(const std::vector<KeyEntry>& live_entries, const std::string& key,
                                  const Vertex& vertex) {
  if (live_by_key_.empty()) {
    for (const KeyEntry& entry : live_entries) live_by_key_[entry.key] = &entry;
  }
  const std::string name = options_.renames.apply(key);
  const Asker asker = asker_at(name);
  if (vertex.type_name == kPartsType) return choose_parts(key, vertex, asker);
  if (vertex.value.as_int() != options_.world_size) return choose_for_stranger(key, vertex, asker);

  const VertexId own = vertex.child(std::to_string(options_.rank));
  if (is_tagged_per_rank(vertex) && vertex.type_name != kGeneratorsType) return own;
  if (own == kNoId) return is_live(name) ? choose_for_stranger(key, vertex, asker) : kNoId;
  if (vertex.type_name != kVaryingType || !is_cut_otherwise(asker, own)) return own;
  return leave_alone(key, formatted("it differed between the ranks that saved it, and is sharded "
                                    "otherwise now. {}",
                                    kOtherSharding));
}

RankChoice::Asker RankChoice::asker_at(const std::string& name) const {
  Asker asker;
  bool is_decided = false;
  for (std::string_view key = name;; key = parent_key(key)) {
    const auto per_rank = live_per_rank_.find(key);
    if (asker.per_rank == nullptr && per_rank != live_per_rank_.end())
      asker.per_rank = per_rank->second;
    if (const auto entry = live_by_key_.find(key); entry != live_by_key_.end()) {
      const Vertex& vertex = live_.vertices[entry->second->vertex];
      if (key == name) asker.vertex = &vertex;
      asker.is_generator |= vertex.has_role(Role::kGenerator);
      if (!is_decided && vertex.kind == VertexKind::kModule) {
        // A copy of a state dict does not say which of its tensors are parameters.
        asker.is_buffer = vertex.traits.identity && asker.vertex != nullptr &&
                          asker.vertex->tensor != kNoId &&
                          live_.tensors[asker.vertex->tensor].traits.buffer;
        is_decided = true;
      }
      const bool is_empty = std::ranges::all_of(
          vertex.children, [&](const Edge& edge) { return live_.vertices[edge.child].is_annex(); });
      if (!is_decided && (vertex.is_receiver() || vertex.kind == VertexKind::kOptimizer ||
                          (is_empty && vertex.kind != VertexKind::kTensor && !key.empty()))) {
        asker.takes_whatever = is_decided = true;
      }
    }
    if (key.empty()) return asker;
  }
}

bool RankChoice::is_live(const std::string& name) const {
  const auto below = live_by_key_.lower_bound(name + ".");
  return live_by_key_.contains(name) ||
         (below != live_by_key_.end() && is_under(below->first, name));
}

// Each rank would take its shard from another of the saved tensors, and make one that none had.
bool RankChoice::is_cut_otherwise(const Asker& asker, VertexId own) const {
  const TensorId saved = saved_.vertices[own].tensor;
  if (asker.per_rank != nullptr || asker.vertex == nullptr || asker.vertex->tensor == kNoId ||
      saved == kNoId) {
    return false;
  }
  const std::string& layout = live_.tensors[asker.vertex->tensor].layout;
  return !layout.empty() && layout != saved_.tensors[saved].layout;
}

VertexId RankChoice::choose_parts(const std::string& key, const Vertex& vertex,
                                  const Asker& asker) {
  const VertexId all = vertex.child(kUnionName);
  if (all == kNoId) return kNoId;
  const bool is_same_job = vertex.value.as_int() == options_.world_size;
  const VertexId own = is_same_job ? vertex.child(std::to_string(options_.rank)) : kNoId;
  if (own == kNoId) {
    const bool is_tagged =
        asker.per_rank != nullptr && asker.per_rank->traits.on_resize != OnResize::kMismatch;
    const bool takes_all = !asker.takes_whatever || is_unitable(saved_, all, variants_of(vertex));
    return takes_all && !is_tagged ? all : choose_for_stranger(key, vertex, asker);
  }
  std::unordered_set<std::string_view> own_names;
  for (const Edge& edge : saved_.vertices[own].children) own_names.insert(edge.name);
  if (own_names.size() == saved_.vertices[all].children.size() || asker.per_rank != nullptr)
    return own;
  // A key is unused only if no rank of the group uses it, so all have to see it.
  if (!asker.takes_whatever && options_.is_collective) return all;
  for (const Edge& edge : saved_.vertices[all].children) {
    const std::string name = options_.renames.apply(join_keys(key, edge.name));
    if (own_names.contains(edge.name) || !is_live(name)) continue;
    if (!asker.takes_whatever) return all;
    const auto tensors = tensors_from(saved_, edge.child);
    const auto is_sharded = [&](TensorId id) { return !saved_.tensors[id].layout.empty(); };
    if (std::ranges::any_of(tensors, is_sharded)) return all;
    if (std::ranges::all_of(tensors, [&](TensorId id) { return saved_.tensors[id].shape.empty(); }))
      continue;
    return leave_alone(
        key, formatted("it has {}, which only other ranks saved. If each rank is to get back what "
                       "it had, wrap it in {}. If layers have moved between ranks, restore "
                       "the modules themselves",
                       quote(edge.name), per_rank_text()));
  }
  return own;
}

// For a rank that is none of those that saved the vertex.
VertexId RankChoice::choose_for_stranger(const std::string& key, const Vertex& vertex,
                                         const Asker& asker) {
  const std::string name = options_.renames.apply(key);
  const int64_t saved_size = vertex.value.as_int();
  if (vertex.children.empty()) return kNoId;
  if (vertex.type_name == kShardsType) {
    return leave_alone(std::string(parent_key(key)),
                       formatted("saved on {} ranks, but there are {}. {}", saved_size,
                                 options_.world_size, kOtherSharding));
  }
  const VertexId lowest = vertex.children[0].child;
  if (!is_live(name) && !asker.takes_whatever) return lowest;  // So that it shows as unused.

  const Vertex tag = asker.per_rank != nullptr ? Vertex{.type_name = asker.per_rank->type_name,
                                                        .traits = asker.per_rank->traits}
                                               : Vertex{.type_name = vertex.type_name};
  if (asker.per_rank != nullptr && tag.type_name.starts_with(kMergedType)) return kEveryRank;
  if (tag.traits.on_resize == OnResize::kNothing) return leave_alone(key);
  if (tag.traits.on_resize == OnResize::kRankModuloSaved) {
    const VertexId wrapped = vertex.child(std::to_string(options_.rank % saved_size));
    return wrapped != kNoId ? wrapped : lowest;
  }
  if (vertex.type_name == kBuffersType || (asker.is_buffer && vertex.type_name == kVaryingType))
    return lowest;
  if (tag.type_name == kGeneratorsType || (asker.is_generator && asker.per_rank == nullptr)) {
    const VertexId own = vertex.child(std::to_string(options_.rank));
    return own != kNoId ? own : leave_alone(key);
  }
  const std::string ranks = saved_size == options_.world_size
                                ? formatted("rank {} had none", options_.rank)
                                : formatted("there are {}", options_.world_size);
  if (asker.per_rank != nullptr) {
    return leave_alone(
        key, formatted("saved for each of {} ranks, but {}. Give {} {}", saved_size, ranks,
                       spelt("PerRank or RNG", "per_rank() or rng()"), resize_advice()));
  }
  return leave_alone(key, formatted("it differed between the {} ranks that saved it, but {}. "
                                    "Exclude it, or wrap it in {} with {}",
                                    saved_size, ranks, per_rank_text(), resize_advice()));
}

VertexId RankChoice::leave_alone(const std::string& key, std::string reason) {
  const std::string name = options_.renames.apply(key);
  if (options_.selection.of(key) == Selected::kNo || !is_under(name, options_.within)) reason = {};
  left_alone_.emplace(name, std::move(reason));
  return kNoId;
}

}  // namespace torchcairn
