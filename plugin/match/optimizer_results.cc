#include "match/optimizer_results.h"

#include <algorithm>

#include "base/text.h"
#include "match/optimizer_checks.h"

namespace torchcairn {
namespace {

class OptimizerResult {
 public:
  OptimizerResult(Matching& matching, const OptimizerPairs& pairs, std::vector<bool> misfits)
      : live_(matching.live),
        saved_(matching.saved),
        ledger_(matching.ledger),
        reads_(matching.reads),
        results_(matching.results),
        pairs_(pairs),
        misfits_(std::move(misfits)) {}

  VertexId build() {
    const VertexId result =
        graph_.add({.kind = VertexKind::kDict, .type_name = std::string(kMatchedType)});
    graph_.link(result, "param_groups", extract_options());
    graph_.link(result, "state", extract_slots());
    if (pairs_.loads_itself()) extract_the_rest(result);
    return result;
  }

 private:
  bool takes_all_slots() const {
    return pairs_.saved_state != kNoId && saved_.selected(pairs_.saved_state) == Selected::kWholly;
  }
  // For a subtree whose live twin has the key `live_key`, and whose tensors it reuses.
  Extractor::PlaceTensor placer(EntryId top, std::string live_key, size_t parameter);
  VertexId extract(EntryId top, std::string live_key, size_t parameter);
  // `twin`, if it can stand for the new tensor that `read` would make.
  TensorId reusable(TensorId twin, const TensorRead& read) const;
  TensorRead new_slot(EntryId id, size_t parameter, std::string_view name) const;
  void extract_the_rest(VertexId result);
  VertexId extract_options();
  VertexId extract_slots();
  // Says whether the live dict of slots can stay as it is, with each of its tensors filled.
  bool fills_slots(EntryId saved, const Vertex& live, size_t parameter);
  // Some optimizers keep state that belongs to no parameter. An empty dict clears the live one.
  void extract_unowned(VertexId state);
  void report_missing(const std::string& key);

  const LiveView& live_;
  const SavedView& saved_;
  Ledger& ledger_;
  Reads& reads_;
  Results& results_;
  Graph& graph_ = results_.graph();
  const OptimizerPairs& pairs_;
  std::vector<bool> misfits_;
};

Extractor::PlaceTensor OptimizerResult::placer(EntryId top, std::string live_key,
                                               size_t parameter) {
  return [this, top, live_key = std::move(live_key), parameter](EntryId id) {
    const std::string& key = saved_.entries()[id].key;
    const std::string_view below = relative_key(key, saved_.entries()[top].key);
    const TensorId twin = live_.tensor_at(join_keys(live_key, below));
    const TensorRead read = new_slot(id, parameter, below);
    if (read.dtype != saved_.graph().tensors[read.saved].dtype) {
      ledger_.status().cast.push_back(saved_.name(id));
    } else if (const auto reused = reads_.try_in_place(id, reusable(twin, read))) {
      return *reused;
    }
    return reads_.add(read);
  };
}

VertexId OptimizerResult::extract(EntryId top, std::string live_key, size_t parameter) {
  const EntryId twin = live_.find_partly_selected(live_key);
  const VertexId result =
      results_.extractor().extract(top, placer(top, std::move(live_key), parameter));
  results_.keep_unselected(twin, result);
  return result;
}

TensorId OptimizerResult::reusable(TensorId twin, const TensorRead& read) const {
  if (pairs_.loads_itself() || twin == kNoId) return kNoId;
  const MemoryOrder& order = saved_.graph().tensors[read.saved].order;
  const bool is_reordered = read.destination != Destination::kNew && read.in_saved_order &&
                            !order.empty() && order != live_.graph().tensors[twin].order;
  return is_reordered ? kNoId : twin;
}

TensorRead OptimizerResult::new_slot(EntryId id, size_t parameter, std::string_view name) const {
  const TensorId source = saved_.vertex(id).tensor;
  const TensorSpec& spec = saved_.graph().tensors[source];
  if (parameter == kUnpaired || name == "step")
    return {source, kNoId, Destination::kNew, spec.dtype};
  const TensorId live = pairs_.live[parameter].tensor;
  const KeyEntry& entry = saved_.entries()[id];
  const bool is_alike =
      spec.shape == pairs_.shape_of(parameter) && !(entry.is_part && entry.per_rank);
  TensorRead read{source, live, is_alike ? Destination::kLike : Destination::kBeside, spec.dtype};

  const EntryId from = pairs_.saved_value(parameter);
  const TensorId owner = from == kNoId ? kNoId : saved_.vertex(from).tensor;
  const TensorSpec* was = owner == kNoId ? nullptr : &saved_.graph().tensors[owner];
  // A slot that lay in memory as its parameter did still does, as fused kernels demand.
  const bool lay_alike = was != nullptr ? was->order == spec.order : is_row_major(spec.order);
  read.in_saved_order = !is_alike || !lay_alike || reads_.is_allocated_as_saved(live);
  // A parameter that was cast takes its moments along, or no step would run.
  const bool is_cast = pairs_.matching.options.cast || reads_.source_of(live) != kNoId;
  if (is_cast && was != nullptr && was->dtype == spec.dtype && !spec.shape.empty() &&
      !entry.is_part) {
    read.dtype = live_.graph().tensors[live].dtype;
  }
  return read;
}

void OptimizerResult::extract_the_rest(VertexId result) {
  for (const EntryId id : saved_.children(pairs_.saved_id)) {
    const std::string& name = saved_.entries()[id].edge->name;
    if (name == "state" || name == "param_groups" || !saved_.is_selected(id)) continue;
    results_.extract_into(result, id);
  }
  for (const EntryId id : live_.entry(pairs_.live_id).children()) {
    const std::string& name = live_.entry(id).edge->name;
    if (name != "state" && name != "param_groups") results_.keep_if_unselected(id, result);
  }
}

VertexId OptimizerResult::extract_options() {
  const VertexId groups = graph_.add({.kind = VertexKind::kList});
  for (size_t group = 0; group < pairs_.group_partner.size(); ++group) {
    const VertexId options = graph_.add({.kind = VertexKind::kDict});
    graph_.link(groups, group, options);
    if (pairs_.group_partner[group] == kUnpaired) {
      report_missing(pairs_.group_key(group));
      continue;
    }
    for (const EntryId id : saved_.children(pairs_.saved_groups[pairs_.group_partner[group]])) {
      const std::string& name = saved_.entries()[id].edge->name;
      if (is_live_option(name)) {
        ledger_.mark_all_used(id);
      } else if (saved_.is_selected(id)) {
        results_.extractor().extract_into(
            options, id, placer(id, join_keys(pairs_.group_key(group), name), kUnpaired));
      }
    }
    const EntryId live = live_.find_partly_selected(pairs_.group_key(group));
    if (live == kNoId) continue;
    for (const EntryId id : live_.entry(live).children()) {
      if (!is_live_option(live_.entry(id).edge->name)) results_.keep_if_unselected(id, options);
    }
  }
  return groups;
}

bool OptimizerResult::fills_slots(EntryId saved, const Vertex& live, size_t parameter) {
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
           reads_.try_in_place(id, reusable(live_.graph().vertices[twin.child].tensor, read));
  };
  if (!std::ranges::equal(saved_.children(saved), live.children, is_filled)) return false;
  for (const EntryId id : saved_.children(saved)) ledger_.mark_restored(id);
  return true;
}

VertexId OptimizerResult::extract_slots() {
  std::unordered_map<std::string_view, const Vertex*> fixed_slots;
  const std::vector<Vertex>& vertices = live_.graph().vertices;
  const VertexId live_state = pairs_.vertex().child("state");
  for (const Edge& edge : vertices[live_state].children) {
    const Vertex& slots = vertices[edge.child];
    if (slots.kind == VertexKind::kDict && slots.has_role(Role::kFixed))
      fixed_slots[edge.name] = &slots;
  }
  const VertexId state = graph_.add({.kind = VertexKind::kDict});
  for (size_t i = 0; i < pairs_.live.size(); ++i) {
    if (pairs_.partner[i] == kUnpaired) {
      // Some optimizers list frozen parameters, and others do not.
      const bool is_idle =
          live_.graph().tensors[pairs_.live[i].tensor].traits.frozen &&
          is_key(pairs_.live[i].name) &&
          vertices[live_state].child(parameter_segment(pairs_.live[i].name)) == kNoId;
      if (!pairs_.falls_back && !pairs_.traits_of(i).optional && !pairs_.live[i].is_repeat &&
          !is_idle)
        report_missing(pairs_.slots_key(i));
      continue;
    }
    if (misfits_[i] || (live_.leaves_any_alone() && live_.is_left_alone(pairs_.slots_key(i))))
      continue;
    const EntryId slots = pairs_.saved_slots(i);
    if (pairs_.traits_of(i).independent || pairs_.live[i].is_repeat) {
      if (slots != kNoId) ledger_.mark_all_used(slots);
    } else if (slots != kNoId && saved_.is_selected(slots)) {
      const auto fixed = fixed_slots.find(parameter_segment(pairs_.live[i].name));
      if (fixed != fixed_slots.end() && fills_slots(slots, *fixed->second, i)) continue;
      graph_.link(state, i, extract(slots, pairs_.slots_key(i), i));
    } else if (slots == kNoId && takes_all_slots()) {
      graph_.link(state, i, graph_.add({.kind = VertexKind::kDict}));  // Clears the live slots.
    }
  }
  extract_unowned(state);
  return state;
}

void OptimizerResult::extract_unowned(VertexId state) {
  for (const auto& [name, id] : pairs_.unclaimed_slots) {
    if (!saved_.is_selected(id) || saved_.entries()[id].edge->is_integer) continue;
    graph_.link(state, name, extract(id, join_keys(pairs_.key(), "state." + name), kUnpaired));
  }
  if (!takes_all_slots()) return;
  std::unordered_set<std::string> owned(pairs_.live.size());
  for (const LiveParameter& parameter : pairs_.live)
    owned.insert(parameter_segment(parameter.name));
  for (const Edge& edge : pairs_.live_part("state").children) {
    if (!owned.contains(edge.name) && !pairs_.unclaimed_slots.contains(edge.name))
      graph_.link(state, edge.name, graph_.add({.kind = VertexKind::kDict}));
  }
}

void OptimizerResult::report_missing(const std::string& key) {
  if (live_.selected(key) == Selected::kWholly) ledger_.status().missing.push_back(key);
}

}  // namespace

void match_optimizer(Matching& matching, EntryId live, EntryId saved,
                     const std::vector<LiveParameter>& parameters, EntryPairs objects) {
  if (const auto pairs = OptimizerPairs::find(matching, live, saved, parameters)) {
    const bool groups_fit = check_groups(*pairs, matching.ledger);
    std::vector<bool> misfits = find_misfit_slots(*pairs, matching.ledger);
    const bool positions_fit = check_own_positions(*pairs, matching);
    check_positions_of_schedulers(*pairs, objects, matching);
    if (groups_fit && positions_fit) {
      matching.results.deliver(live, OptimizerResult(matching, *pairs, std::move(misfits)).build());
      return;
    }
  } else {
    matching.ledger.mismatch(
        matching.live.key(live),
        matching.saved.vertex(saved).kind == VertexKind::kOptimizer
            ? "it was saved without its state or its param_groups. Exclude its state, or all of it"
            : formatted("saved {}, live an optimizer", matching.saved.describe(saved)));
  }
  // Half of another optimizer's state is worse than none.
  matching.ledger.mark_all_used(saved);
  matching.live.leave_alone(matching.live.key(live));
}

}  // namespace torchcairn
