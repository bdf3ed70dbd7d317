#include "match/optimizer_pairs.h"

#include <algorithm>

#include "base/text.h"
#include "graph/stages.h"

namespace torchcairn {
namespace {

bool read_saved_parameters(OptimizerPairs& pairs, Ledger& ledger) {
  const SavedView& view = pairs.matching.saved;
  const EntryId groups = view.child(pairs.saved_id, "param_groups");
  pairs.saved_state = view.child(pairs.saved_id, "state");
  const bool needs_slots =
      pairs.matching.live.selected(join_keys(pairs.key(), "state")) != Selected::kNo;
  if (groups == kNoId || (pairs.saved_state == kNoId && needs_slots)) return false;
  if (pairs.saved_state != kNoId) {
    for (const EntryId id : view.children(pairs.saved_state))
      pairs.unclaimed_slots.emplace(view.entries()[id].edge->name, id);
  }
  for (const EntryId group : view.children(groups)) {
    const EntryId list = view.child(group, "params");
    if (list == kNoId) return false;
    ledger.mark_used(list);
    const Value& names = view.vertex(list).value;
    for (const Value& name : names.kind() == Value::Kind::kList ? names.as_list() : Value::List()) {
      const auto slots = pairs.unclaimed_slots.extract(parameter_segment(name));
      pairs.saved.push_back({name, pairs.saved_groups.size(), slots ? slots.mapped() : kNoId});
    }
    pairs.own_groups.push_back(pairs.saved_groups.size());
    pairs.saved_groups.push_back(group);
  }
  if (auto own = positions_of_own_groups(view.vertex(groups), pairs.matching.options.rank)) {
    pairs.own_groups = std::move(*own);
    pairs.is_staged = true;
  }
  return true;
}

void pair_up(OptimizerPairs& pairs, size_t live, size_t saved) {
  pairs.partner[live] = saved;
  pairs.saved[saved].is_paired = true;
}

// Finds the live parameter that a saved key stands for.
class LiveParameterIndex {
 public:
  explicit LiveParameterIndex(const OptimizerPairs& pairs)
      : live_(pairs.matching.live), saved_(pairs.matching.saved) {
    for (size_t i = 0; i < pairs.live.size(); ++i) {
      const LiveParameter& it = pairs.live[i];
      if (is_key(it.name)) by_name_.emplace(it.name.as_string(), i);
      by_vertex_.emplace(it.vertex, i);
      by_tensor_.emplace(it.tensor, i);
      if (const EntryId source = pairs.matching.reads.source_of(it.tensor); source != kNoId)
        by_saved_tensor_.emplace(saved_.vertex(source).tensor, i);
    }
  }

  // The live model may know a tied parameter by another of its keys.
  size_t find(const std::string& key) const {
    if (by_name_.contains(key)) return by_name_.at(key);
    if (const EntryId twin = live_.find(key); twin != kNoId) {
      if (by_vertex_.contains(live_.entry(twin).vertex))
        return by_vertex_.at(live_.entry(twin).vertex);
      if (by_tensor_.contains(live_.vertex(twin).tensor))
        return by_tensor_.at(live_.vertex(twin).tensor);
    }
    const EntryId entry = saved_.find(key);
    const auto found = by_saved_tensor_.find(entry == kNoId ? kNoId : saved_.vertex(entry).tensor);
    return found == by_saved_tensor_.end() ? kUnpaired : found->second;
  }

 private:
  const LiveView& live_;
  const SavedView& saved_;
  std::unordered_map<std::string_view, size_t> by_name_;
  std::unordered_map<VertexId, size_t> by_vertex_;
  std::unordered_map<TensorId, size_t> by_tensor_;
  std::unordered_map<TensorId, size_t> by_saved_tensor_;
};

void pair_by_key(OptimizerPairs& pairs) {
  const LiveParameterIndex index(pairs);
  for (size_t saved = 0; saved < pairs.saved.size(); ++saved) {
    const Value& name = pairs.saved[saved].name;
    if (!is_key(name)) continue;
    const size_t first = index.find(pairs.matching.saved.renames().apply(name.as_string()));
    for (size_t live = first; live < pairs.live.size(); ++live) {
      if (pairs.partner[live] != kUnpaired || pairs.live[live].vertex != pairs.live[first].vertex)
        continue;
      pair_up(pairs, live, saved);
      break;
    }
  }
}

// Two parameters that both have keys, and different ones, are never paired.
void pair_by_position(OptimizerPairs& pairs) {
  // LibTorch lists the parameters of a shared module each time, and Python lists them once.
  for (const auto& [only_unnamed, with_repeats] :
       {std::pair(false, true), {false, false}, {true, true}}) {
    std::vector<size_t> live;
    std::vector<size_t> saved;
    for (size_t i = 0; i < pairs.live.size(); ++i) {
      const bool is_free = pairs.partner[i] == kUnpaired && !pairs.traits_of(i).optional &&
                           (with_repeats || !pairs.live[i].is_repeat);
      if (is_free && !(only_unnamed && is_key(pairs.live[i].name))) live.push_back(i);
    }
    for (size_t i = 0; i < pairs.saved.size(); ++i) {
      const SavedParameter& parameter = pairs.saved[i];
      if (!parameter.is_paired && !(only_unnamed && is_key(parameter.name))) saved.push_back(i);
    }
    const bool can_pair = std::ranges::equal(live, saved, [&](size_t a, size_t b) {
      return !is_key(pairs.live[a].name) || !is_key(pairs.saved[b].name);
    });
    for (size_t i = 0; can_pair && i < live.size(); ++i) pair_up(pairs, live[i], saved[i]);
  }
}

void pair_fallbacks(OptimizerPairs& pairs) {
  std::vector<size_t> fallbacks;
  for (size_t i = 0; i < pairs.live.size(); ++i) {
    if (pairs.traits_of(i).optional) fallbacks.push_back(i);
  }
  pairs.falls_back = !fallbacks.empty() && fallbacks.size() == pairs.saved.size() &&
                     std::ranges::none_of(pairs.saved, [](const SavedParameter& parameter) {
                       return parameter.is_paired || is_key(parameter.name);
                     });
  for (size_t i = 0; pairs.falls_back && i < fallbacks.size(); ++i) pair_up(pairs, fallbacks[i], i);
}

void pair_groups(OptimizerPairs& pairs) {
  pairs.group_partner.assign(pairs.live_part("param_groups").children.size(), kUnpaired);
  std::vector<bool> has_parameters(pairs.group_partner.size());
  for (size_t i = 0; i < pairs.live.size(); ++i) {
    has_parameters[pairs.live[i].group] = true;
    if (pairs.partner[i] != kUnpaired)
      pairs.group_partner[pairs.live[i].group] = pairs.saved[pairs.partner[i]].group;
  }
  for (size_t group = 0; group < std::min(has_parameters.size(), pairs.own_groups.size());
       ++group) {
    if (!has_parameters[group] && pairs.own_groups[group] < pairs.saved_groups.size())
      pairs.group_partner[group] = pairs.own_groups[group];
  }
}

}  // namespace

std::optional<OptimizerPairs> OptimizerPairs::find(Matching& matching, EntryId live_id,
                                                   EntryId saved_id,
                                                   const std::vector<LiveParameter>& live) {
  OptimizerPairs pairs{matching, live_id, saved_id, live};
  if (!read_saved_parameters(pairs, matching.ledger)) return std::nullopt;
  pairs.partner.assign(live.size(), kUnpaired);
  pair_by_key(pairs);
  pair_by_position(pairs);
  pair_fallbacks(pairs);
  pair_groups(pairs);
  return pairs;
}

std::string OptimizerPairs::group_key(size_t group) const {
  return join_keys(key(), formatted("param_groups.{}", group));
}

std::string OptimizerPairs::slots_key(size_t parameter) const {
  return join_keys(key(), "state." + parameter_segment(live[parameter].name));
}

const Shape& OptimizerPairs::shape_of(size_t parameter) const {
  const TensorSpec& spec = matching.live.graph().tensors[live[parameter].tensor];
  const EntryId source = matching.reads.source_of(live[parameter].tensor);
  if (!spec.traits.unshaped || source == kNoId) return spec.shape;
  return matching.saved.graph().tensors[matching.saved.vertex(source).tensor].shape;
}

EntryId OptimizerPairs::saved_value(size_t parameter) const {
  const EntryId source = matching.reads.source_of(live[parameter].tensor);
  if (source != kNoId || !is_key(live[parameter].name)) return source;
  // Its module loads it, or it is composite.
  return matching.saved.find(live[parameter].name.as_string());
}

}  // namespace torchcairn
