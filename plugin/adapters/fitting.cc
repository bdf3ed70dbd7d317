// Hands a variable what was saved for it, part by part.
#include "torchcairn/fitting.h"

#include <c10/util/Type.h>

#include "adapters/ownership.h"
#include "adapters/restoration.h"
#include "base/text.h"
#include "torchcairn/torchcairn.h"

namespace torchcairn::detail {
namespace {

bool is_list(const Vertex& vertex) {
  return vertex.is_sequence() || vertex.type_name == kNumbersType ||
         (vertex.kind == VertexKind::kValue && vertex.value.kind() == Value::Kind::kList &&
          !vertex.value.is_dict());
}

Assignment fit_children(const State::Contents& live, const State& saved) {
  std::vector<Assignment> steps;
  if (live.vertex.is_sequence()) {
    const std::vector<State> sources = list_items(saved);
    if (sources.size() != live.children.size()) refuse_length(sources.size(), live.children.size());
    for (size_t i = 0; i < sources.size(); ++i)
      steps.push_back(fit(live.children[i], sources[i], live.vertex.children[i].name));
    return all_of(std::move(steps));
  }
  const State::Items items = dict_items(saved);
  std::map<std::string_view, const State*> unused;
  for (const auto& [name, item] : items) unused.emplace(name, &item);
  for (size_t i = 0; i < live.children.size(); ++i) {
    const std::string& name = live.vertex.children[i].name;
    const auto source = unused.extract(name);
    if (!source) throw MismatchError(formatted("it was saved without {}", quote(name)));
    steps.push_back(fit(live.children[i], *source.mapped(), name));
  }
  if (!unused.empty()) {
    throw MismatchError(
        formatted("it was saved with {}, which it has no place for", quote(unused.begin()->first)));
  }
  return all_of(std::move(steps));
}

// For a module or the like that matching has not seen, since the restore itself has made it.
Assignment fit_object(const State& live, const State& saved) {
  FittingPass& pass = FittingPass::current();
  if (!live.is_tensor()) pass.note_new_module();
  const RestoreOptions options{.cast = pass.casts()};
  StateRestoration(live, options).check(saved);
  return [live, saved, options] { restore_from(saved, live, options); };
}

Assignment fit_unnamed(const State& live, const State& saved) {
  const State::Contents& contents = live.contents();
  if (saved.contents().is_kept) return {};
  if (contents.accept) return contents.accept(saved);
  if (contents.now) {
    const State inner = contents.now();
    return all_of({fit_unnamed(inner, saved)}, [live, inner] {});  // They may own what is assigned.
  }
  if (contents.describe || live.is_tensor()) return fit_object(live, saved);
  if (contents.vertex.kind == VertexKind::kPerRank) return fit_unnamed(contents.children[0], saved);
  if (!contents.vertex.is_leaf()) return fit_children(contents, saved);
  if (saved.value() != contents.vertex.value) refuse_constant();
  return {};
}

}  // namespace

State variable(std::function<State()> current, Accept accept, VariableKind kind) {
  return State::of({.now = std::move(current), .accept = std::move(accept), .variable_kind = kind});
}

Assignment fit(const State& live, const State& saved, std::string_view name) {
  try {
    return fit_unnamed(live, saved);
  } catch (const CheckpointError& error) {
    if (name.empty()) throw;
    throw MismatchError(formatted("in {}, {}", quote(name), error.message()));
  }
}

void assign_now(const State& live, const State& saved) {
  const FittingPass pass(/*is_trial=*/false, /*casts=*/false);
  if (const Assignment assign = fit(live, saved)) assign();
}

bool is_trial() { return FittingPass::current().is_trial(); }

Assignment all_of(std::vector<Assignment> assignments, Assignment last) {
  assignments.push_back(std::move(last));
  return [assignments = std::move(assignments)] {
    for (const Assignment& assign : assignments) {
      if (assign) assign();
    }
  };
}

std::vector<State> list_items(const State& saved) {
  const State::Contents& contents = saved.contents();
  if (!is_list(contents.vertex))
    throw MismatchError("expected a list, but found " + found_in(saved));
  std::vector<State> items;
  for (auto& [position, item] : saved.items()) {
    if (position != std::to_string(items.size())) {
      throw MismatchError(formatted(
          "its item {} is left out, and there is no live one. Exclude all of it", items.size()));
    }
    items.push_back(std::move(item));
  }
  return items;
}

State::Items dict_items(const State& saved) {
  const Vertex& vertex = saved.contents().vertex;
  if (vertex.is_mapping() && !saved.is_tensor()) return saved.items();
  if (!is_value(saved) || !vertex.value.is_dict())
    throw MismatchError("expected a dict, but found " + found_in(saved));
  State::Items items;
  const Value::List& flat = vertex.value.as_list();
  for (size_t i = 0; i + 1 < flat.size(); i += 2) {
    const Value& key = flat[i];
    const bool is_text = key.kind() == Value::Kind::kString && key.type() != "int";
    std::string name = is_text ? key.as_string() : key.to_string();
    if (key.type() == "int") name = std::to_string(from_value<uint64_t>(key));
    items.emplace_back(std::move(name), flat[i + 1]);
  }
  return items;
}

bool is_value(const State& saved) { return saved.contents().vertex.kind == VertexKind::kValue; }
bool is_none(const State& saved) {
  return is_value(saved) && saved.contents().vertex.value.is_none();
}

State condition(Value value, std::string advice) {
  const auto accept = [value, advice = std::move(advice)](const State& saved) -> Assignment {
    if (saved.value() == value) return {};
    throw MismatchError(formatted("saved {}, but it is {}. {}", saved.value().to_string(),
                                  value.to_string(), advice));
  };
  return variable([value = std::move(value)] { return State::constant_of(value); }, accept);
}

State whole(const State& parts) {
  return variable([parts] { return parts; },
                  [parts](const State& saved) { return fit(parts, saved); });
}

State tuple_of(std::vector<State> items) {
  State::Contents contents = State::list(std::move(items)).contents();
  contents.vertex.kind = VertexKind::kTuple;
  return State::of(std::move(contents));
}

State dict_by_integers(State::Items items) {
  State::Contents contents = State::dict(std::move(items)).contents();
  for (Edge& edge : contents.vertex.children) edge.is_integer = parse_int(edge.name).has_value();
  return State::of(std::move(contents));
}

bool holds_objects(const State& live) {
  const State::Contents& contents = live.contents();
  if (contents.accept && contents.variable_kind == VariableKind::kCopy) return false;
  if (contents.now) return holds_objects(contents.now());
  return contents.is_object() || std::ranges::any_of(contents.children, holds_objects);
}

void check_can_be_dropped(const State& live) {
  if (!holds_objects(live)) return;
  throw MismatchError(
      "it has a module or an optimizer that was not saved, and a restore drops none. Remove that "
      "first");
}

void refuse_to_make(const std::type_info& type) {
  throw MismatchError(formatted(
      "a {} was saved, and there is no live one to restore it into. Make that first, or give its "
      "StateTraits a make()",
      c10::demangle(type.name())));
}

void refuse_constant() {
  throw MismatchError("it is a constant, so it cannot take what was saved. Pass a variable with &");
}

}  // namespace torchcairn::detail
