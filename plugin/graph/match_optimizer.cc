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
        partner_(live_.size(), kUnpaired) {}

  void run() {
    if (!read_saved_parameters()) {
      fail(key_, formatted("saved {}, live an optimizer",
                           saved_.graph().describe(saved_.entries()[saved_id_].node)));
    } else {
      pair_by_key();
      pair_by_position();
      pair_groups();
      check_slots();
    }
    // Half of another optimizer's state is worse than none.
    if (failed_) {
      matcher_.mark_all_used(saved_id_);
      return;
    }
    const NodeId result = results_.add({.kind = NodeKind::kDict});
    results_.link(result, "param_groups", extract_options());
    results_.link(result, "state", extract_slots());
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
    for (size_t i = 0; i < live_.size(); ++i) {
      by_live_tensor.emplace(live_[i].tensor, i);
      const EntryId source = matcher_.fills_[live_[i].tensor].source;
      if (source != kNoId) by_saved_tensor.emplace(saved_.node(source).tensor, i);
    }
    for (size_t saved = 0; saved < parameters_.size(); ++saved) {
      if (!is_named(parameters_[saved].name)) continue;
      const std::string name = saved_.renames().apply(parameters_[saved].name.as_string());
      const EntryId entry = saved_.find(name);
      size_t live = kUnpaired;
      if (const auto at = by_live_tensor.find(matcher_.live_tensor(name));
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
        if (partner_[i] == kUnpaired && !(only_unnamed && is_named(live_[i].name)))
          live.push_back(i);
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
      check_options(group);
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
        if (saved_.node(id).tensor == kNoId || !is_among(kElementwiseSlots, name)) continue;
        const Shape& shape = saved_.graph().tensors[saved_.node(id).tensor].shape;
        if (shape == shape_of(i)) continue;
        misfits_[i] = true;
        matcher_.mark_all_used(slots);
        matcher_.mismatch(join_keys(slots_key(i), name),
                          formatted("saved {}, but the live parameter is {}", shape_text(shape),
                                    shape_text(shape_of(i))));
      }
    }
  }

  bool is_in_saved_order() const {
    return std::ranges::equal(partner_, std::views::iota(size_t{0}, parameters_.size()));
  }

  // Copies a subtree whose live twin has the key `live_key`, reusing that one's tensors.
  NodeId extract(EntryId top, const std::string& live_key, size_t parameter) {
    return matcher_.extractor_.extract(top, [&](EntryId id) {
      const std::string& key = saved_.entries()[id].key;
      const std::string_view below = relative_key(key, saved_.entries()[top].key);
      const TensorId twin = matcher_.live_tensor(join_keys(live_key, below));
      const TensorRead read = new_slot(id, parameter, below);
      if (read.dtype != saved_.graph().tensors[read.saved].dtype) {
        matcher_.match_.status.cast.push_back(saved_.name(id));
      } else if (const auto reused = matcher_.try_in_place(id, twin)) {
        return *reused;
      }
      return matcher_.add_read(read);
    });
  }

  TensorRead new_slot(EntryId id, size_t parameter, std::string_view name) const {
    const TensorId source = saved_.node(id).tensor;
    const TensorSpec& spec = saved_.graph().tensors[source];
    if (parameter == kUnpaired || name == "step")
      return {source, kNoId, Destination::kNew, spec.dtype};
    const TensorId live = live_[parameter].tensor;
    // A parameter that was cast on request takes its moments along, or no step would run.
    EntryId filled_from = matcher_.fills_[live].source;
    if (filled_from == kNoId && matcher_.options_.cast && is_named(live_[parameter].name)) {
      filled_from = saved_.find(live_[parameter].name.as_string());  // Its module loads it.
    }
    const bool follows =
        filled_from != kNoId && saved_.node(filled_from).tensor != kNoId && !spec.shape.empty() &&
        saved_.graph().tensors[saved_.node(filled_from).tensor].dtype == spec.dtype;
    return {source, live,
            spec.shape == shape_of(parameter) ? Destination::kLike : Destination::kBeside,
            follows ? matcher_.live_.tensors[live].dtype : spec.dtype};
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
          results_.link(options, name, extract(id, join_keys(group_key(group), name), kUnpaired));
        }
      }
    }
    return groups;
  }

  NodeId extract_slots() {
    const NodeId state = results_.add({.kind = NodeKind::kDict});
    for (size_t i = 0; i < live_.size(); ++i) {
      if (partner_[i] == kUnpaired) {
        report_missing(slots_key(i));
        continue;
      }
      if (misfits_[i]) continue;
      const EntryId slots = parameters_[partner_[i]].slots;
      if (slots != kNoId && is_selected(slots)) {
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

  std::vector<SavedParameter> parameters_;
  std::vector<EntryId> saved_groups_;
  EntryId saved_state_ = kNoId;
  std::map<std::string, EntryId> unclaimed_slots_;

  std::vector<size_t> partner_;        // For each live parameter, the saved one.
  std::vector<size_t> group_partner_;  // For each live group, the saved one.
  std::vector<bool> misfits_;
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
