// Whether saved options and slots can serve the live optimizer.
#include <algorithm>
#include <array>

#include "layout/box.h"
#include "match/optimizer_matcher.h"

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

}  // namespace

void OptimizerMatcher::check_options(size_t group) {
  const EntryId saved_group = saved_groups_[group_partner_[group]];
  for (const EntryId id : saved_.children(saved_group)) {
    const std::string& name = saved_.entries()[id].edge->name;
    if (is_live_option(name) || !is_selected(id)) continue;
    const Vertex& option = saved_.vertex(id);
    const std::string saved_text = saved_.describe(id);
    const VertexId live_id = live_group(group).child(name);
    if (live_id == kNoId) {
      if (is_off(option) || !changes_the_mathematics(saved_.vertex(saved_id_), name)) continue;
      fail(join_keys(group_key(group), name),
           formatted("saved {}, but the live optimizer has no such option", saved_text));
    } else if (const Vertex& live = matcher_.live_.vertices[live_id];
               live.has_role(Role::kFixed) && as_number(live.value) != as_number(option.value)) {
      fail(join_keys(group_key(group), name),
           formatted("saved {}, but the live optimizer always has {}", saved_text,
                     live.value.to_string()));
    }
  }
  if (saved_.selected(saved_group) != Selected::kWholly) return;
  for (const Edge& edge : live_group(group).children) {
    const Vertex& option = matcher_.live_.vertices[edge.child];
    if (!is_live_option(edge.name) && !is_off(option) && !option.has_role(Role::kFixed) &&
        changes_the_mathematics(matcher_.live_vertex(live_id_), edge.name) &&
        saved_.child(saved_group, edge.name) == kNoId) {
      fail(join_keys(group_key(group), edge.name), "the saved optimizer has no such option");
    }
  }
}

const Shape& OptimizerMatcher::shape_of(size_t live) const {
  const TensorSpec& spec = matcher_.live_.tensors[live_[live].tensor];
  const EntryId source = matcher_.fills_[live_[live].tensor].source;
  if (!spec.traits.unshaped || source == kNoId) return spec.shape;
  return saved_.graph().tensors[saved_.vertex(source).tensor].shape;
}

std::optional<Shape> OptimizerMatcher::saved_shape(EntryId id) const {
  const Vertex& vertex = saved_.vertex(id);
  if (vertex.tensor != kNoId) return saved_.graph().tensors[vertex.tensor].shape;
  const Value* sizes = vertex.kind == VertexKind::kComposite ? vertex.value.find("shape") : nullptr;
  if (sizes == nullptr) return std::nullopt;
  Shape shape;
  for (const Value& size : sizes->as_list()) shape.push_back(size.as_int());
  return shape;
}

EntryId OptimizerMatcher::saved_parameter(size_t live) const {
  const EntryId source = matcher_.fills_[live_[live].tensor].source;
  if (source != kNoId || !is_named(live_[live].name)) return source;
  return saved_.find(live_[live].name.as_string());  // Its module loads it, or it is composite.
}

bool OptimizerMatcher::is_elementwise(const std::string& name, const Shape& shape,
                                      size_t live) const {
  const bool is_usual_name = is_among(kElementwiseSlots, name);
  const std::string& type = matcher_.live_vertex(live_id_).type_name;
  if (is_usual_name && !loads_itself_ && (type.empty() || type.starts_with("torch."))) return true;
  const EntryId parameter = saved_parameter(live);
  if (const auto was = parameter == kNoId ? std::nullopt : saved_shape(parameter))
    return *was != shape_of(live) && (*was == shape || is_usual_name);
  return is_usual_name &&
         std::ranges::any_of(std::views::iota(size_t{0}, live_.size()),
                             [&](size_t other) { return shape_of(other) == shape; });
}

void OptimizerMatcher::check_slots() {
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

}  // namespace torchcairn
