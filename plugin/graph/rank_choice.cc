#include "graph/rank_choice.h"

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

std::vector<NodeId> variants_of(const Node& parts) {
  std::set<NodeId> variants;
  for (const Edge& edge : parts.children) {
    if (edge.is_integer) variants.insert(edge.child);
  }
  return {variants.begin(), variants.end()};
}

}  // namespace

NodeId RankChoice::choose_live(const std::string& key, const Node& node) {
  live_per_rank_[key] = &node;
  return node.children.empty() ? kNoId : node.children[0].child;
}

NodeId RankChoice::choose_saved(const std::vector<KeyEntry>& live_entries, const std::string& key,
                                const Node& node) {
  if (live_by_key_.empty()) {
    for (const KeyEntry& entry : live_entries) live_by_key_[entry.key] = &entry;
  }
  const std::string name = options_.renames.apply(key);
  const Asker asker = asker_at(name);
  if (node.type_name == kPartsType) return choose_parts(key, node, asker);
  if (node.value.as_int() != options_.world_size) return choose_for_stranger(key, node, asker);

  const NodeId own = node.child(std::to_string(options_.rank));
  if (is_tagged_per_rank(node) && node.type_name != kGeneratorsType) return own;
  if (own == kNoId) return is_live(name) ? choose_for_stranger(key, node, asker) : kNoId;
  if (node.type_name != kVaryingType || !is_cut_otherwise(asker, own)) return own;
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
      const Node& node = live_.nodes[entry->second->node];
      if (key == name) asker.node = &node;
      asker.is_generator |= node.has_role(Role::kGenerator);
      if (!is_decided && node.kind == NodeKind::kModule) {
        // A copy of a state dict does not say which of its tensors are parameters.
        asker.is_buffer = node.traits.identity && asker.node != nullptr &&
                          asker.node->tensor != kNoId &&
                          live_.tensors[asker.node->tensor].traits.buffer;
        is_decided = true;
      }
      const bool is_empty = std::ranges::all_of(
          node.children, [&](const Edge& edge) { return live_.nodes[edge.child].is_annex(); });
      if (!is_decided && (node.is_receiver() || node.kind == NodeKind::kOptimizer ||
                          (is_empty && node.kind != NodeKind::kTensor && !key.empty()))) {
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
bool RankChoice::is_cut_otherwise(const Asker& asker, NodeId own) const {
  const TensorId saved = saved_.nodes[own].tensor;
  if (asker.per_rank != nullptr || asker.node == nullptr || asker.node->tensor == kNoId ||
      saved == kNoId) {
    return false;
  }
  const std::string& layout = live_.tensors[asker.node->tensor].layout;
  return !layout.empty() && layout != saved_.tensors[saved].layout;
}

NodeId RankChoice::choose_parts(const std::string& key, const Node& node, const Asker& asker) {
  const NodeId all = node.child(kUnionName);
  if (all == kNoId) return kNoId;
  const bool is_same_job = node.value.as_int() == options_.world_size;
  const NodeId own = is_same_job ? node.child(std::to_string(options_.rank)) : kNoId;
  if (own == kNoId) {
    const bool is_tagged =
        asker.per_rank != nullptr && asker.per_rank->traits.on_resize != OnResize::kMismatch;
    const bool takes_all = !asker.takes_whatever || is_unitable(saved_, all, variants_of(node));
    return takes_all && !is_tagged ? all : choose_for_stranger(key, node, asker);
  }
  std::unordered_set<std::string_view> own_names;
  for (const Edge& edge : saved_.nodes[own].children) own_names.insert(edge.name);
  if (own_names.size() == saved_.nodes[all].children.size() || asker.per_rank != nullptr)
    return own;
  // A key is unused only if no rank of the group uses it, so all have to see it.
  if (!asker.takes_whatever && options_.is_collective) return all;
  for (const Edge& edge : saved_.nodes[all].children) {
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

// For a rank that is none of those that saved the node.
NodeId RankChoice::choose_for_stranger(const std::string& key, const Node& node,
                                       const Asker& asker) {
  const std::string name = options_.renames.apply(key);
  const int64_t saved_size = node.value.as_int();
  if (node.children.empty()) return kNoId;
  if (node.type_name == kShardsType) {
    return leave_alone(std::string(parent_key(key)),
                       formatted("saved on {} ranks, but there are {}. {}", saved_size,
                                 options_.world_size, kOtherSharding));
  }
  const NodeId lowest = node.children[0].child;
  if (!is_live(name) && !asker.takes_whatever) return lowest;  // So that it shows as unused.

  const Node tag = asker.per_rank != nullptr ? Node{.type_name = asker.per_rank->type_name,
                                                    .traits = asker.per_rank->traits}
                                             : Node{.type_name = node.type_name};
  if (asker.per_rank != nullptr && tag.type_name.starts_with(kMergedType)) return kEveryRank;
  if (tag.traits.on_resize == OnResize::kNothing) return leave_alone(key);
  if (tag.traits.on_resize == OnResize::kRankModuloSaved) {
    const NodeId wrapped = node.child(std::to_string(options_.rank % saved_size));
    return wrapped != kNoId ? wrapped : lowest;
  }
  if (node.type_name == kBuffersType || (asker.is_buffer && node.type_name == kVaryingType))
    return lowest;
  if (tag.type_name == kGeneratorsType || (asker.is_generator && asker.per_rank == nullptr)) {
    const NodeId own = node.child(std::to_string(options_.rank));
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

NodeId RankChoice::leave_alone(const std::string& key, std::string reason) {
  const std::string name = options_.renames.apply(key);
  if (options_.selection.of(key) == Selected::kNo || !is_under(name, options_.within)) reason = {};
  left_alone_.emplace(name, std::move(reason));
  return kNoId;
}

}  // namespace torchcairn
