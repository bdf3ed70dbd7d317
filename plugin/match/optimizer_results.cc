// The result for an optimizer: its options and slots, arranged as the live one has them.
#include <algorithm>
#include <unordered_set>

#include "match/optimizer_matcher.h"

namespace torchcairn {

void OptimizerMatcher::run() {
  if (!read_saved_parameters()) {
    fail(key_,
         saved_.vertex(saved_id_).kind == VertexKind::kOptimizer
             ? "it was saved without its state or its param_groups. Exclude its state, or all of it"
             : formatted("saved {}, live an optimizer", saved_.describe(saved_id_)));
  } else {
    pair_by_key();
    pair_by_position();
    pair_fallbacks();
    pair_groups();
    check_slots();
    check_own_positions();
    check_positions_of_schedulers();
  }
  // Half of another optimizer's state is worse than none.
  if (failed_) {
    matcher_.mark_all_used(saved_id_);
    matcher_.leave_alone(key_);
    return;
  }
  const VertexId result =
      results_.add({.kind = VertexKind::kDict, .type_name = std::string(kMatchedType)});
  results_.link(result, "param_groups", extract_options());
  results_.link(result, "state", extract_slots());
  if (loads_itself_) extract_the_rest(result);
  matcher_.deliver(live_id_, result);
}

Extractor::PlaceTensor OptimizerMatcher::placer(EntryId top, std::string live_key,
                                                size_t parameter) {
  return [this, top, live_key = std::move(live_key), parameter](EntryId id) {
    const std::string& key = saved_.entries()[id].key;
    const std::string_view below = relative_key(key, saved_.entries()[top].key);
    const TensorId twin = matcher_.live_tensor(join_keys(live_key, below));
    const TensorRead read = new_slot(id, parameter, below);
    if (read.dtype != saved_.graph().tensors[read.saved].dtype) {
      matcher_.match_.status.cast.push_back(saved_.name(id));
    } else if (const auto reused = matcher_.try_in_place(id, reusable(twin, read))) {
      return *reused;
    }
    return matcher_.add_read(read);
  };
}

VertexId OptimizerMatcher::extract(EntryId top, std::string live_key, size_t parameter) {
  const EntryId twin = matcher_.find_partly_selected(live_key);
  const VertexId result =
      matcher_.extractor_.extract(top, placer(top, std::move(live_key), parameter));
  matcher_.keep_unselected(twin, result);
  return result;
}

TensorId OptimizerMatcher::reusable(TensorId twin, const TensorRead& read) const {
  if (loads_itself_ || twin == kNoId) return kNoId;
  const MemoryOrder& order = saved_.graph().tensors[read.saved].order;
  const bool is_reordered = read.destination != Destination::kNew && read.in_saved_order &&
                            !order.empty() && order != matcher_.live_.tensors[twin].order;
  return is_reordered ? kNoId : twin;
}

TensorRead OptimizerMatcher::new_slot(EntryId id, size_t parameter, std::string_view name) const {
  const TensorId source = saved_.vertex(id).tensor;
  const TensorSpec& spec = saved_.graph().tensors[source];
  if (parameter == kUnpaired || name == "step")
    return {source, kNoId, Destination::kNew, spec.dtype};
  const TensorId live = live_[parameter].tensor;
  const KeyEntry& entry = saved_.entries()[id];
  const bool is_alike = spec.shape == shape_of(parameter) && !(entry.is_part && entry.per_rank);
  TensorRead read{source, live, is_alike ? Destination::kLike : Destination::kBeside, spec.dtype};

  const EntryId from = saved_parameter(parameter);
  const TensorId owner = from == kNoId ? kNoId : saved_.vertex(from).tensor;
  const TensorSpec* was = owner == kNoId ? nullptr : &saved_.graph().tensors[owner];
  // A slot that lay in memory as its parameter did still does, as fused kernels demand.
  const bool lay_alike = was != nullptr ? was->order == spec.order : is_row_major(spec.order);
  read.in_saved_order = !is_alike || !lay_alike || matcher_.is_allocated_as_saved(live);
  // A parameter that was cast takes its moments along, or no step would run.
  const bool is_cast = matcher_.options_.cast || matcher_.fills_[live].source != kNoId;
  if (is_cast && was != nullptr && was->dtype == spec.dtype && !spec.shape.empty() &&
      !entry.is_part) {
    read.dtype = matcher_.live_.tensors[live].dtype;
  }
  return read;
}

void OptimizerMatcher::extract_the_rest(VertexId result) {
  for (const EntryId id : saved_.children(saved_id_)) {
    const std::string& name = saved_.entries()[id].edge->name;
    if (name == "state" || name == "param_groups" || !is_selected(id)) continue;
    matcher_.extractor_.extract_into(result, id,
                                     std::bind_front(&Matcher::place_for_receiver, &matcher_));
  }
  for (const EntryId id : matcher_.live_entries_[live_id_].children()) {
    const std::string& name = matcher_.live_entries_[id].edge->name;
    if (name != "state" && name != "param_groups") matcher_.keep_if_unselected(id, result);
  }
}

VertexId OptimizerMatcher::extract_options() {
  const VertexId groups = results_.add({.kind = VertexKind::kList});
  for (size_t group = 0; group < group_partner_.size(); ++group) {
    const VertexId options = results_.add({.kind = VertexKind::kDict});
    results_.link(groups, group, options);
    if (group_partner_[group] == kUnpaired) {
      report_missing(group_key(group));
      continue;
    }
    for (const EntryId id : saved_.children(saved_groups_[group_partner_[group]])) {
      const std::string& name = saved_.entries()[id].edge->name;
      if (is_live_option(name)) {
        matcher_.mark_all_used(id);
      } else if (is_selected(id)) {
        matcher_.extractor_.extract_into(options, id,
                                         placer(id, join_keys(group_key(group), name), kUnpaired));
      }
    }
    const EntryId live = matcher_.find_partly_selected(group_key(group));
    if (live == kNoId) continue;
    for (const EntryId id : matcher_.live_entries_[live].children()) {
      if (!is_live_option(matcher_.live_entries_[id].edge->name))
        matcher_.keep_if_unselected(id, options);
    }
  }
  return groups;
}

bool OptimizerMatcher::fills_slots(EntryId saved, const Vertex& live, size_t parameter) {
  const Vertex& slots = saved_.vertex(saved);
  if (slots.kind != VertexKind::kDict || !slots.type_name.empty() ||
      saved_.selected(saved) != Selected::kWholly) {
    return false;
  }
  const auto is_filled = [&](EntryId id, const Edge& twin) {
    const Vertex& slot = saved_.vertex(id);
    const Edge& edge = *saved_.entries()[id].edge;
    if (slot.kind != VertexKind::kTensor || !slot.type_name.empty() || edge.name != twin.name ||
        edge.is_integer != twin.is_integer) {
      return false;
    }
    const TensorRead read = new_slot(id, parameter, edge.name);
    return read.dtype == saved_.graph().tensors[read.saved].dtype &&
           matcher_.try_in_place(id, reusable(matcher_.live_.vertices[twin.child].tensor, read));
  };
  if (!std::ranges::equal(saved_.children(saved), live.children, is_filled)) return false;
  for (const EntryId id : saved_.children(saved)) {
    matcher_.mark_used(id);
    matcher_.match_.status.restored.push_back(saved_.name(id));
  }
  return true;
}

VertexId OptimizerMatcher::extract_slots() {
  std::unordered_map<std::string_view, const Vertex*> fixed_slots;
  const std::vector<Vertex>& vertices = matcher_.live_.vertices;
  const VertexId live_state = matcher_.live_vertex(live_id_).child("state");
  for (const Edge& edge : vertices[live_state].children) {
    const Vertex& slots = vertices[edge.child];
    if (slots.kind == VertexKind::kDict && slots.has_role(Role::kFixed))
      fixed_slots[edge.name] = &slots;
  }
  const VertexId state = results_.add({.kind = VertexKind::kDict});
  for (size_t i = 0; i < live_.size(); ++i) {
    if (partner_[i] == kUnpaired) {
      // Some optimizers list frozen parameters, and others do not.
      const bool is_idle = matcher_.live_.tensors[live_[i].tensor].traits.frozen &&
                           is_named(live_[i].name) &&
                           vertices[live_state].child(parameter_segment(live_[i].name)) == kNoId;
      if (!falls_back_ && !traits_of(i).optional && !live_[i].is_repeat && !is_idle)
        report_missing(slots_key(i));
      continue;
    }
    if (misfits_[i] || (!matcher_.left_alone_.empty() && matcher_.is_left_alone(slots_key(i))))
      continue;
    const EntryId slots = parameters_[partner_[i]].slots;
    if (traits_of(i).independent || live_[i].is_repeat) {
      if (slots != kNoId) matcher_.mark_all_used(slots);
    } else if (slots != kNoId && is_selected(slots)) {
      const auto fixed = fixed_slots.find(parameter_segment(live_[i].name));
      if (fixed != fixed_slots.end() && fills_slots(slots, *fixed->second, i)) continue;
      results_.link(state, i, extract(slots, slots_key(i), i));
    } else if (slots == kNoId && takes_all_slots()) {
      results_.link(state, i, results_.add({.kind = VertexKind::kDict}));  // Clears the live slots.
    }
  }
  extract_unowned(state);
  return state;
}

void OptimizerMatcher::extract_unowned(VertexId state) {
  for (const auto& [name, id] : unclaimed_slots_) {
    if (!is_selected(id) || saved_.entries()[id].edge->is_integer) continue;
    results_.link(state, name, extract(id, join_keys(key_, "state." + name), kUnpaired));
  }
  if (!takes_all_slots()) return;
  std::unordered_set<std::string> owned(live_.size());
  for (const LiveParameter& parameter : live_) owned.insert(parameter_segment(parameter.name));
  for (const Edge& edge :
       matcher_.live_.vertices[matcher_.live_vertex(live_id_).child("state")].children) {
    if (!owned.contains(edge.name) && !unclaimed_slots_.contains(edge.name))
      results_.link(state, edge.name, results_.add({.kind = VertexKind::kDict}));
  }
}

void OptimizerMatcher::report_missing(const std::string& key) {
  if (matcher_.live_selected(key) == Selected::kWholly)
    matcher_.match_.status.missing.push_back(key);
}

void Matcher::match_optimizer(EntryId id) {
  if (delivered_[live_entries_[id].vertex] || is_left_alone(live_entries_[id].key)) return;
  const EntryId saved = saved_.find(live_entries_[id].key);
  if (saved == kNoId) {
    missing_entries_.push_back(id);
  } else {
    OptimizerMatcher(*this, id, saved).run();
  }
}

}  // namespace torchcairn
