#include "match/optimizer_checks.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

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

// Slots that have their parameter's shape in every optimizer that uses the name.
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
bool is_off(const Vertex& option) {
  return option.kind == VertexKind::kValue && as_number(option.value) == 0;
}

bool changes_the_mathematics(const Vertex& optimizer, const std::string& option) {
  const bool declares = optimizer.value.kind() == Value::Kind::kList;
  return is_among(kKnownOptions, option) ||
         (declares && std::ranges::count(optimizer.value.as_list(), Value(option)) > 0);
}

bool check_group_options(const OptimizerPairs& pairs, size_t group, Ledger& ledger) {
  const SavedView& view = pairs.matching.saved;
  const Vertex& live_group =
      pairs.matching.live.graph().vertices[pairs.live_part("param_groups").children[group].child];
  bool fits = true;
  const auto object = [&](const std::string& option, std::string reason) {
    ledger.mismatch(join_keys(pairs.group_key(group), option), std::move(reason));
    fits = false;
  };
  const EntryId saved_group = pairs.saved_groups[pairs.group_partner[group]];
  for (const EntryId id : view.children(saved_group)) {
    const std::string& name = view.entries()[id].edge->name;
    if (is_live_option(name) || !view.is_selected(id)) continue;
    const Vertex& option = view.vertex(id);
    const std::string saved_text = view.describe(id);
    const VertexId live_id = live_group.child(name);
    if (live_id == kNoId) {
      if (is_off(option) || !changes_the_mathematics(view.vertex(pairs.saved_id), name)) continue;
      object(name, formatted("saved {}, but the live optimizer has no such option", saved_text));
    } else if (const Vertex& live = pairs.matching.live.graph().vertices[live_id];
               live.has_role(Role::kFixed) && as_number(live.value) != as_number(option.value)) {
      object(name, formatted("saved {}, but the live optimizer always has {}", saved_text,
                             live.value.to_string()));
    }
  }
  if (view.selected(saved_group) != Selected::kWholly) return fits;
  for (const Edge& edge : live_group.children) {
    const Vertex& option = pairs.matching.live.graph().vertices[edge.child];
    if (!is_live_option(edge.name) && !is_off(option) && !option.has_role(Role::kFixed) &&
        changes_the_mathematics(pairs.vertex(), edge.name) &&
        view.child(saved_group, edge.name) == kNoId) {
      object(edge.name, "the saved optimizer has no such option");
    }
  }
  return fits;
}

// Of a tensor, composite or not.
std::optional<Shape> saved_shape(const SavedView& view, EntryId id) {
  const Vertex& vertex = view.vertex(id);
  if (vertex.tensor != kNoId) return view.graph().tensors[vertex.tensor].shape;
  const Value* sizes = vertex.kind == VertexKind::kComposite ? vertex.value.find("shape") : nullptr;
  if (sizes == nullptr) return std::nullopt;
  Shape shape;
  for (const Value& size : sizes->as_list()) shape.push_back(size.as_int());
  return shape;
}

// Whether a slot of this saved shape must have its parameter's. Optimizers from elsewhere use the
// usual names for moments of low rank too.
bool is_elementwise(const OptimizerPairs& pairs, const std::string& name, const Shape& shape,
                    size_t live) {
  const bool is_usual_name = is_among(kElementwiseSlots, name);
  const std::string& type = pairs.vertex().type_name;
  if (is_usual_name && !pairs.loads_itself() && (type.empty() || type.starts_with("torch.")))
    return true;
  const EntryId parameter = pairs.saved_value(live);
  if (const auto was =
          parameter == kNoId ? std::nullopt : saved_shape(pairs.matching.saved, parameter))
    return *was != pairs.shape_of(live) && (*was == shape || is_usual_name);
  return is_usual_name &&
         std::ranges::any_of(std::views::iota(size_t{0}, pairs.live.size()),
                             [&](size_t other) { return pairs.shape_of(other) == shape; });
}

}  // namespace

bool check_groups(const OptimizerPairs& pairs, Ledger& ledger) {
  const SavedView& view = pairs.matching.saved;
  bool fits = true;
  std::vector<size_t> sources(pairs.group_partner.size(), kUnpaired);
  for (size_t i = 0; i < pairs.live.size(); ++i) {
    if (pairs.partner[i] == kUnpaired) continue;
    const size_t group = pairs.live[i].group;
    const size_t source = pairs.saved[pairs.partner[i]].group;
    const size_t earlier = std::exchange(sources[group], source);
    if (earlier == kUnpaired || earlier == source || !view.is_selected(pairs.saved_groups[source]))
      continue;
    ledger.mismatch(pairs.group_key(group),
                    formatted("its parameters were saved in the groups {} and {}. Group them as "
                              "they were, or leave the options out with select",
                              earlier, source));
    fits = false;
  }
  for (size_t group = 0; group < sources.size() && !pairs.loads_itself(); ++group) {
    const size_t partner = pairs.group_partner[group];
    if (partner != kUnpaired && view.is_selected(pairs.saved_groups[partner]))
      fits &= check_group_options(pairs, group, ledger);
  }
  return fits;
}

std::vector<bool> find_misfit_slots(const OptimizerPairs& pairs, Ledger& ledger) {
  const SavedView& view = pairs.matching.saved;
  std::vector<bool> misfits(pairs.live.size());
  for (size_t i = 0; i < misfits.size(); ++i) {
    const EntryId slots = pairs.saved_slots(i);
    if (slots == kNoId || !view.is_selected(slots)) continue;
    for (const EntryId id : view.children(slots)) {
      const std::string& name = view.entries()[id].edge->name;
      const std::optional<Shape> shape = saved_shape(view, id);
      if (!shape || *shape == pairs.shape_of(i) || !is_elementwise(pairs, name, *shape, i))
        continue;
      misfits[i] = true;
      ledger.mark_all_used(slots);
      ledger.mismatch(join_keys(pairs.slots_key(i), name),
                      formatted("saved {}, but the live parameter is {}", shape_text(*shape),
                                shape_text(pairs.shape_of(i))));
    }
  }
  return misfits;
}

}  // namespace torchcairn
