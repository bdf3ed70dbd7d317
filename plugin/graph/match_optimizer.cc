// Slots follow their parameter, and options follow their group's parameters.
#include <algorithm>
#include <array>

#include "base/log.h"
#include "base/text.h"
#include "graph/matcher.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

constexpr size_t kUnpaired = SIZE_MAX;

// They choose an implementation or label the group, so the live ones stay.
constexpr auto kLiveOptions = std::to_array<std::string_view>(
    {"params", "param_names", "foreach", "fused", "capturable", "differentiable"});

// For checkpoints from other formats, which do not say what their optimizer declared.
constexpr auto kKnownOptions = std::to_array<std::string_view>({"lr",
                                                                "betas",
                                                                "eps",
                                                                "weight_decay",
                                                                "amsgrad",
                                                                "maximize",
                                                                "momentum",
                                                                "dampening",
                                                                "nesterov",
                                                                "alpha",
                                                                "centered",
                                                                "rho",
                                                                "lr_decay",
                                                                "decoupled_weight_decay",
                                                                "momentum_decay",
                                                                "etas",
                                                                "step_sizes",
                                                                "lambd",
                                                                "t0",
                                                                "history_size",
                                                                "line_search_fn"});

// These have their parameter's shape in every optimizer that uses the name.
constexpr auto kElementwiseSlots = std::to_array<std::string_view>(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg",
     "grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"});

bool is_among(const auto& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::optional<double> as_number(const Value& value) {
  if (value.is_none()) return 0;
  if (value.kind() == Value::Kind::kBool) return value.as_bool() ? 1 : 0;
  if (value.kind() == Value::Kind::kInt || value.kind() == Value::Kind::kDouble) {
    return value.as_double();
  }
  return std::nullopt;
}

// None, False or zero: what an optimizer without the option does anyway.
bool is_off(const Node& option) {
  return option.kind == NodeKind::kValue && as_number(option.value) == 0;
}

bool changes_the_mathematics(const Node& optimizer, const std::string& option) {
  const bool declares = optimizer.value.kind() == Value::Kind::kList;
  return is_among(kKnownOptions, option) ||
         (declares && std::ranges::count(optimizer.value.as_list(), Value(option)) > 0);
}

}  // namespace

class OptimizerMatcher {
 public:
  OptimizerMatcher(Matcher& matcher, EntryId live, EntryId saved)
      : matcher_(matcher),
        saved_(matcher.saved_),
        results_(matcher.match_.results),
        live_id_(live),
        saved_id_(saved),
        key_(matcher.live_entries_[live].key),
        live_(matcher.parameters_.at(matcher.live_entries_[live].node)),
        loads_itself_(matcher.live_node(live).traits.receiver),
        partner_(live_.size(), kUnpaired) {}

  void run() {
    if (!read_saved_parameters()) {
      fail(key_, formatted("saved {}, live an optimizer",
                           saved_.graph().describe(saved_.entries()[saved_id_].node)));
    } else {
      pair_by_key();
      pair_by_position();
      pair_fallbacks();
      pair_groups();
      check_slots();
    }
    // Half of another optimizer's state is worse than none.
    if (failed_) {
      matcher_.mark_all_used(saved_id_);
      return;
    }
    const NodeId result =
        results_.add({.kind = NodeKind::kDict, .type_name = std::string(kMatchedType)});
    results_.link(result, "param_groups", extract_options());
    results_.link(result, "state", extract_slots());
    if (loads_itself_) extract_the_rest(result);
    matcher_.deliver(live_id_, result);
  }

 private:
  struct SavedParameter {
    Value name;
    size_t group;
    EntryId slots = kNoId;
    bool paired = false;
  };

  static bool is_named(const Value& name) { return name.kind() == Value::Kind::kString; }

  void fail(const std::string& key, std::string reason) {
    matcher_.mismatch(key, std::move(reason));
    failed_ = true;
  }

  const NodeTraits& traits_of(size_t live) const {
    return matcher_.live_.nodes[live_[live].node].traits;
  }

  std::string slots_key(size_t live) const {
    return join_keys(key_, "state." + parameter_segment(live_[live].name));
  }

  std::string group_key(size_t group) const {
    return join_keys(key_, formatted("param_groups.{}", group));
  }

  const Node& live_group(size_t group) const {
    return matcher_.live_.nodes[live_groups().children[group].child];
  }

  const Node& live_groups() const {
    return matcher_.live_.nodes[matcher_.live_node(live_id_).child("param_groups")];
  }

  bool read_saved_parameters() {
    const EntryId groups = saved_.child(saved_id_, "param_groups");
    saved_state_ = saved_.child(saved_id_, "state");
    if (groups == kNoId || saved_state_ == kNoId) return false;
    for (const EntryId id : saved_.children(saved_state_)) {
      unclaimed_slots_.emplace(saved_.entries()[id].edge->name, id);
    }
    for (const EntryId group : saved_.children(groups)) {
      const EntryId list = saved_.child(group, "params");
      if (list == kNoId) return false;
      matcher_.mark_used(list);
      const Value& names = saved_.node(list).value;
      for (const Value& name :
           names.kind() == Value::Kind::kList ? names.as_list() : Value::List()) {
        const auto slots = unclaimed_slots_.extract(parameter_segment(name));
        parameters_.push_back({name, saved_groups_.size(), slots ? slots.mapped() : kNoId});
      }
      saved_groups_.push_back(group);
    }
    return true;
  }

  void pair(size_t live, size_t saved) {
    partner_[live] = saved;
    parameters_[saved].paired = true;
  }

  void pair_by_key() {
    // The live model may know a tied parameter by another of its keys.
    std::unordered_map<TensorId, size_t> by_live_tensor;
    std::unordered_map<TensorId, size_t> by_saved_tensor;
    std::unordered_map<NodeId, size_t> by_live_node;
    for (size_t i = 0; i < live_.size(); ++i) {
      by_live_tensor.emplace(live_[i].tensor, i);
      by_live_node.emplace(live_[i].node, i);
      const EntryId source = matcher_.fills_[live_[i].tensor].source;
      if (source != kNoId) by_saved_tensor.emplace(saved_.node(source).tensor, i);
    }
    for (size_t saved = 0; saved < parameters_.size(); ++saved) {
      if (!is_named(parameters_[saved].name)) continue;
      const std::string name = saved_.renames().apply(parameters_[saved].name.as_string());
      const EntryId entry = saved_.find(name);
      const EntryId twin = matcher_.find_live(name);
      size_t live = kUnpaired;
      if (twin != kNoId && by_live_node.contains(matcher_.live_entries_[twin].node)) {
        live = by_live_node[matcher_.live_entries_[twin].node];
      } else if (const auto at = by_live_tensor.find(matcher_.live_tensor(name));
                 at != by_live_tensor.end()) {
        live = at->second;
      } else if (entry != kNoId && by_saved_tensor.contains(saved_.node(entry).tensor)) {
        live = by_saved_tensor[saved_.node(entry).tensor];
      }
      if (live != kUnpaired && partner_[live] == kUnpaired) pair(live, saved);
    }
  }

  // Two parameters that both have keys, and different ones, are never paired.
  void pair_by_position() {
    for (const bool only_unnamed : {false, true}) {
      std::vector<size_t> live;
      std::vector<size_t> saved;
      for (size_t i = 0; i < live_.size(); ++i) {
        const bool is_free = partner_[i] == kUnpaired && !traits_of(i).optional;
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

  void pair_fallbacks() {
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

  void pair_groups() {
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
      if (!has_parameters[group] && group < saved_groups_.size()) partner = group;
      if (partner == kUnpaired || !is_selected(saved_groups_[partner])) continue;
      if (!loads_itself_) check_options(group);
      if (partner != group && saved_groups_.size() == group_partner_.size()) {
        log_warning(
            formatted("{} was saved as group {}. Its options follow it, but a scheduler's values "
                      "for each group go by position",
                      quote(group_key(group)), partner));
      }
    }
  }

  bool is_selected(EntryId id) const { return saved_.selected(id) != Selected::kNo; }

  void check_options(size_t group) {
    const EntryId saved_group = saved_groups_[group_partner_[group]];
    for (const EntryId id : saved_.children(saved_group)) {
      const std::string& name = saved_.entries()[id].edge->name;
      if (is_among(kLiveOptions, name) || !is_selected(id)) continue;
      const Node& option = saved_.node(id);
      const std::string saved_text = saved_.graph().describe(saved_.entries()[id].node);
      const NodeId live_id = live_group(group).child(name);
      if (live_id == kNoId) {
        if (is_off(option) || !changes_the_mathematics(saved_.node(saved_id_), name)) continue;
        fail(join_keys(group_key(group), name),
             formatted("saved {}, but the live optimizer has no such option", saved_text));
      } else if (const Node& live = matcher_.live_.nodes[live_id];
                 live.traits.fixed && as_number(live.value) != as_number(option.value)) {
        fail(join_keys(group_key(group), name),
             formatted("saved {}, but the live optimizer always has {}", saved_text,
                       live.value.to_string()));
      }
    }
    if (saved_.selected(saved_group) != Selected::kWholly) return;
    for (const Edge& edge : live_group(group).children) {
      const Node& option = matcher_.live_.nodes[edge.child];
      if (!is_among(kLiveOptions, edge.name) && !is_off(option) && !option.traits.fixed &&
          changes_the_mathematics(matcher_.live_node(live_id_), edge.name) &&
          saved_.child(saved_group, edge.name) == kNoId) {
        fail(join_keys(group_key(group), edge.name), "the saved optimizer has no such option");
      }
    }
  }

  // The parameter's shape once it is restored.
  const Shape& shape_of(size_t live) const {
    const TensorSpec& spec = matcher_.live_.tensors[live_[live].tensor];
    const EntryId source = matcher_.fills_[live_[live].tensor].source;
    if (!spec.traits.unshaped || source == kNoId) return spec.shape;
    return saved_.graph().tensors[saved_.node(source).tensor].shape;
  }

  // Of a tensor, composite or not.
  std::optional<Shape> saved_shape(EntryId id) const {
    const Node& node = saved_.node(id);
    if (node.tensor != kNoId) return saved_.graph().tensors[node.tensor].shape;
    const Value* sizes = node.kind == NodeKind::kComposite ? node.value.find("shape") : nullptr;
    if (sizes == nullptr) return std::nullopt;
    Shape shape;
    for (const Value& size : sizes->as_list()) shape.push_back(size.as_int());
    return shape;
  }

  // What the checkpoint has of the live parameter itself, or kNoId.
  EntryId saved_parameter(size_t live) const {
    const EntryId source = matcher_.fills_[live_[live].tensor].source;
    if (source != kNoId || !is_named(live_[live].name)) return source;
    return saved_.find(live_[live].name.as_string());  // Its module loads it, or it is composite.
  }

  // Whether a slot of this saved shape must have its parameter's. Optimizers from elsewhere use
  // the usual names for moments of low rank too.
  bool is_elementwise(const std::string& name, const Shape& shape, size_t live) const {
    const bool is_usual_name = is_among(kElementwiseSlots, name);
    const std::string& type = matcher_.live_node(live_id_).type_name;
    if (is_usual_name && !loads_itself_ && (type.empty() || type.starts_with("torch.")))
      return true;
    const EntryId parameter = saved_parameter(live);
    if (const auto was = parameter == kNoId ? std::nullopt : saved_shape(parameter))
      return *was != shape_of(live) && (*was == shape || is_usual_name);
    return is_usual_name &&
           std::ranges::any_of(std::views::iota(size_t{0}, live_.size()),
                               [&](size_t other) { return shape_of(other) == shape; });
  }

  void check_slots() {
    misfits_.resize(live_.size());
    for (size_t i = 0; i < live_.size(); ++i) {
      const EntryId slots = partner_[i] == kUnpaired ? kNoId : parameters_[partner_[i]].slots;
      if (slots == kNoId || !is_selected(slots)) continue;
      for (const EntryId id : saved_.children(slots)) {
        const std::string& name = saved_.entries()[id].edge->name;
        if (name == "old_dirs" && !is_in_saved_order()) {
          fail(key_, "L-BFGS keeps one flat history. List the parameters in their saved order");
        }
        const std::optional<Shape> shape = saved_shape(id);
        if (!shape || *shape == shape_of(i) || !is_elementwise(name, *shape, i)) continue;
        misfits_[i] = true;
        matcher_.mark_all_used(slots);
        matcher_.mismatch(join_keys(slots_key(i), name),
                          formatted("saved {}, but the live parameter is {}", shape_text(*shape),
                                    shape_text(shape_of(i))));
      }
    }
  }

  bool is_in_saved_order() const {
    return std::ranges::equal(partner_, std::views::iota(size_t{0}, parameters_.size()));
  }

  // For a subtree whose live twin has the key `live_key`, and whose tensors it reuses.
  Extractor::PlaceTensor placer(EntryId top, std::string live_key, size_t parameter) {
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

  NodeId extract(EntryId top, std::string live_key, size_t parameter) {
    return matcher_.extractor_.extract(top, placer(top, std::move(live_key), parameter));
  }

  // `twin`, if it can stand for the new tensor that `read` would make.
  TensorId reusable(TensorId twin, const TensorRead& read) const {
    if (loads_itself_ || twin == kNoId) return kNoId;
    const MemoryOrder& order = saved_.graph().tensors[read.saved].order;
    const bool is_reordered = read.destination != Destination::kNew && read.in_saved_order &&
                              !order.empty() && order != matcher_.live_.tensors[twin].order;
    return is_reordered ? kNoId : twin;
  }

  TensorRead new_slot(EntryId id, size_t parameter, std::string_view name) const {
    const TensorId source = saved_.node(id).tensor;
    const TensorSpec& spec = saved_.graph().tensors[source];
    if (parameter == kUnpaired || name == "step")
      return {source, kNoId, Destination::kNew, spec.dtype};
    const TensorId live = live_[parameter].tensor;
    const KeyEntry& entry = saved_.entries()[id];
    const bool is_alike = spec.shape == shape_of(parameter) && !(entry.is_part && entry.per_rank);
    TensorRead read{source, live, is_alike ? Destination::kLike : Destination::kBeside, spec.dtype};

    const EntryId from = saved_parameter(parameter);
    const TensorId owner = from == kNoId ? kNoId : saved_.node(from).tensor;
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

  void extract_the_rest(NodeId result) {
    if (!is_in_saved_order() && std::ranges::count(partner_, kUnpaired) == 0 &&
        live_.size() == parameters_.size()) {
      log_warning(
          formatted("{} lists its parameters in another order than the saved one. Its slots "
                    "follow their keys, but what else it keeps may go by position",
                    key_text(key_)));
    }
    for (const EntryId id : saved_.children(saved_id_)) {
      const std::string& name = saved_.entries()[id].edge->name;
      if (name == "state" || name == "param_groups" || !is_selected(id)) continue;
      matcher_.extractor_.extract_into(result, id,
                                       std::bind_front(&Matcher::place_for_receiver, &matcher_));
    }
  }

  NodeId extract_options() {
    const NodeId groups = results_.add({.kind = NodeKind::kList});
    for (size_t group = 0; group < group_partner_.size(); ++group) {
      const NodeId options = results_.add({.kind = NodeKind::kDict});
      results_.link(groups, group, options);
      if (group_partner_[group] == kUnpaired) {
        report_missing(group_key(group));
        continue;
      }
      for (const EntryId id : saved_.children(saved_groups_[group_partner_[group]])) {
        const std::string& name = saved_.entries()[id].edge->name;
        if (is_among(kLiveOptions, name)) {
          matcher_.mark_all_used(id);
        } else if (is_selected(id)) {
          matcher_.extractor_.extract_into(
              options, id, placer(id, join_keys(group_key(group), name), kUnpaired));
        }
      }
    }
    return groups;
  }

  NodeId extract_slots() {
    const NodeId state = results_.add({.kind = NodeKind::kDict});
    for (size_t i = 0; i < live_.size(); ++i) {
      if (partner_[i] == kUnpaired) {
        if (!falls_back_ && !traits_of(i).optional) report_missing(slots_key(i));
        continue;
      }
      if (misfits_[i]) continue;
      const EntryId slots = parameters_[partner_[i]].slots;
      if (traits_of(i).independent) {
        if (slots != kNoId) matcher_.mark_all_used(slots);
      } else if (slots != kNoId && is_selected(slots)) {
        results_.link(state, i, extract(slots, slots_key(i), i));
      } else if (slots == kNoId && saved_.selected(saved_state_) == Selected::kWholly) {
        results_.link(state, i, results_.add({.kind = NodeKind::kDict}));  // Clears the live slots.
      }
    }
    // Some optimizers keep state that belongs to no parameter.
    for (const auto& [name, id] : unclaimed_slots_) {
      if (!is_selected(id) || saved_.entries()[id].edge->is_integer) continue;
      results_.link(state, name, extract(id, join_keys(key_, "state." + name), kUnpaired));
    }
    return state;
  }

  void report_missing(const std::string& key) {
    if (matcher_.live_selected(key) == Selected::kWholly)
      matcher_.match_.status.missing.push_back(key);
  }

  Matcher& matcher_;
  SavedView& saved_;
  Graph& results_;
  EntryId live_id_;
  EntryId saved_id_;
  const std::string& key_;
  const std::vector<LiveParameter>& live_;
  const bool loads_itself_;  // Then it judges its options, and gets tensors of its own.

  std::vector<SavedParameter> parameters_;
  std::vector<EntryId> saved_groups_;
  EntryId saved_state_ = kNoId;
  std::map<std::string, EntryId> unclaimed_slots_;

  std::vector<size_t> partner_;        // For each live parameter, the saved one.
  std::vector<size_t> group_partner_;  // For each live group, the saved one.
  std::vector<bool> misfits_;
  bool falls_back_ = false;
  bool failed_ = false;
};

void Matcher::match_optimizer(EntryId id) {
  if (delivered_[live_entries_[id].node]) return;
  const EntryId saved = saved_.find(live_entries_[id].key);
  if (saved == kNoId) {
    missing_entries_.push_back(id);
  } else {
    OptimizerMatcher(*this, id, saved).run();
  }
}

}  // namespace torchcairn
