// Which saved parameter and group is which live one.
#include <algorithm>

#include "graph/stages.h"
#include "match/optimizer_matcher.h"

namespace torchcairn {

bool OptimizerMatcher::read_saved_parameters() {
  const EntryId groups = saved_.child(saved_id_, "param_groups");
  saved_state_ = saved_.child(saved_id_, "state");
  const bool needs_slots = matcher_.live_selected(join_keys(key_, "state")) != Selected::kNo;
  if (groups == kNoId || (saved_state_ == kNoId && needs_slots)) return false;
  if (saved_state_ != kNoId) {
    for (const EntryId id : saved_.children(saved_state_))
      unclaimed_slots_.emplace(saved_.entries()[id].edge->name, id);
  }
  for (const EntryId group : saved_.children(groups)) {
    const EntryId list = saved_.child(group, "params");
    if (list == kNoId) return false;
    matcher_.mark_used(list);
    const Value& names = saved_.vertex(list).value;
    for (const Value& name : names.kind() == Value::Kind::kList ? names.as_list() : Value::List()) {
      const auto slots = unclaimed_slots_.extract(parameter_segment(name));
      parameters_.push_back({name, saved_groups_.size(), slots ? slots.mapped() : kNoId});
    }
    own_groups_.push_back(saved_groups_.size());
    saved_groups_.push_back(group);
  }
  if (auto own = positions_of_own_groups(saved_.vertex(groups), matcher_.options_.rank)) {
    own_groups_ = std::move(*own);
    is_staged_ = true;
  }
  return true;
}

void OptimizerMatcher::pair(size_t live, size_t saved) {
  partner_[live] = saved;
  parameters_[saved].paired = true;
}

void OptimizerMatcher::pair_by_key() {
  // The live model may know a tied parameter by another of its keys.
  std::unordered_map<TensorId, size_t> by_live_tensor;
  std::unordered_map<TensorId, size_t> by_saved_tensor;
  std::unordered_map<VertexId, size_t> by_live_vertex;
  for (size_t i = 0; i < live_.size(); ++i) {
    by_live_tensor.emplace(live_[i].tensor, i);
    by_live_vertex.emplace(live_[i].vertex, i);
    if (const TensorId copy = matcher_.live_.vertices[live_[i].vertex].tensor; copy != kNoId)
      by_live_tensor.emplace(copy, i);
    const EntryId source = matcher_.fills_[live_[i].tensor].source;
    if (source != kNoId) by_saved_tensor.emplace(saved_.vertex(source).tensor, i);
  }
  for (size_t saved = 0; saved < parameters_.size(); ++saved) {
    if (!is_named(parameters_[saved].name)) continue;
    const std::string name = saved_.renames().apply(parameters_[saved].name.as_string());
    const EntryId entry = saved_.find(name);
    const EntryId twin = matcher_.find_live(name);
    size_t live = kUnpaired;
    if (twin != kNoId && by_live_vertex.contains(matcher_.live_entries_[twin].vertex)) {
      live = by_live_vertex[matcher_.live_entries_[twin].vertex];
    } else if (const auto at = by_live_tensor.find(matcher_.live_tensor(name));
               at != by_live_tensor.end()) {
      live = at->second;
    } else if (entry != kNoId && by_saved_tensor.contains(saved_.vertex(entry).tensor)) {
      live = by_saved_tensor[saved_.vertex(entry).tensor];
    }
    if (live == kUnpaired) continue;
    const VertexId vertex = live_[live].vertex;
    while (live < live_.size() && (partner_[live] != kUnpaired || live_[live].vertex != vertex))
      ++live;
    if (live < live_.size()) pair(live, saved);
  }
}

void OptimizerMatcher::pair_by_position() {
  // LibTorch lists the parameters of a shared module each time, and Python lists them once.
  for (const auto& [only_unnamed, with_repeats] :
       {std::pair(false, true), {false, false}, {true, true}}) {
    std::vector<size_t> live;
    std::vector<size_t> saved;
    for (size_t i = 0; i < live_.size(); ++i) {
      const bool is_free = partner_[i] == kUnpaired && !traits_of(i).optional &&
                           (with_repeats || !live_[i].is_repeat);
      if (is_free && !(only_unnamed && is_named(live_[i].name))) live.push_back(i);
    }
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const SavedParameter& parameter = parameters_[i];
      if (!parameter.paired && !(only_unnamed && is_named(parameter.name))) saved.push_back(i);
    }
    const bool can_pair = std::ranges::equal(live, saved, [&](size_t a, size_t b) {
      return !is_named(live_[a].name) || !is_named(parameters_[b].name);
    });
    for (size_t i = 0; can_pair && i < live.size(); ++i) pair(live[i], saved[i]);
  }
}

void OptimizerMatcher::pair_fallbacks() {
  std::vector<size_t> fallbacks;
  for (size_t i = 0; i < live_.size(); ++i) {
    if (traits_of(i).optional) fallbacks.push_back(i);
  }
  falls_back_ = !fallbacks.empty() && fallbacks.size() == parameters_.size() &&
                std::ranges::none_of(parameters_, [](const SavedParameter& parameter) {
                  return parameter.paired || is_named(parameter.name);
                });
  for (size_t i = 0; falls_back_ && i < fallbacks.size(); ++i) pair(fallbacks[i], i);
}

void OptimizerMatcher::pair_groups() {
  group_partner_.assign(live_groups().children.size(), kUnpaired);
  std::vector<bool> has_parameters(group_partner_.size());
  for (size_t i = 0; i < live_.size(); ++i) {
    has_parameters[live_[i].group] = true;
    if (partner_[i] == kUnpaired) continue;
    size_t& partner = group_partner_[live_[i].group];
    const size_t saved = parameters_[partner_[i]].group;
    if (partner != kUnpaired && partner != saved && is_selected(saved_groups_[saved])) {
      fail(group_key(live_[i].group),
           formatted("its parameters were saved in the groups {} and {}. Group them as they "
                     "were, or leave the options out with select",
                     partner, saved));
    }
    partner = saved;
  }
  for (size_t group = 0; group < group_partner_.size(); ++group) {
    size_t& partner = group_partner_[group];
    if (!has_parameters[group] && group < own_groups_.size() &&
        own_groups_[group] < saved_groups_.size())
      partner = own_groups_[group];
    if (partner == kUnpaired || !is_selected(saved_groups_[partner])) continue;
    if (!loads_itself_) check_options(group);
  }
}

bool OptimizerMatcher::is_in_saved_order() const {
  return std::ranges::equal(partner_, std::views::iota(size_t{0}, parameters_.size()));
}

}  // namespace torchcairn
