#include "match/objects.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "graph/fit.h"
#include "graph/marks.h"

namespace torchcairn {
namespace {

// Without its module, since classes move.
std::string class_name(const Vertex& record) {
  return record.type_name.substr(record.type_name.find_last_of(". ") + 1);
}

// Python's schedulers take any dict for their attributes, and would go on from step 0.
bool is_foreign_scheduler(const Vertex& live, const Vertex& saved) {
  const auto is_of_cpp = [](const Edge& it) {
    return it.name == "step_count" || it.name == "archive";
  };
  return saved.type_name.empty() && saved.child("step_count") != kNoId &&
         std::ranges::all_of(saved.children, is_of_cpp) && live.child("step_count") == kNoId &&
         live.type_name.starts_with(kStateOfType) &&
         (live.child("last_epoch") != kNoId ||
          class_name(live).find("Scheduler") != std::string::npos);
}

// What a module, an optimizer or an object with a state dict was saved as. A copy of a module's
// state dict is a module's vertex too.
bool needs_live_object(const Vertex& saved) {
  const bool is_built = saved.type_name.empty() || saved.type_name.starts_with("collections.") ||
                        saved.type_name.starts_with("torchcairn.");
  const bool is_object = saved.kind == VertexKind::kModule || saved.kind == VertexKind::kOptimizer;
  return (is_object && !is_built) || saved.type_name.starts_with(kStateOfType);
}

std::optional<std::string> unmet_condition(const Matching& matching, EntryId id, EntryId saved) {
  const std::vector<Vertex>& vertices = matching.live.graph().vertices;
  const VertexId live = matching.live.vertex(id).child(kConditionsName);
  const EntryId stored = live == kNoId ? kNoId : matching.saved.child(saved, kConditionsName);
  if (stored == kNoId || !vertices[live].is_annex()) return std::nullopt;
  for (const Edge& edge : vertices[live].children) {
    const Vertex& now = vertices[edge.child];
    const EntryId then = matching.saved.child(stored, edge.name);
    if (then == kNoId || matching.saved.vertex(then).value == now.value) continue;
    return formatted("saved with {}={}, but the live one has {}. {}", edge.name,
                     matching.saved.vertex(then).value.to_string(), now.value.to_string(),
                     now.type_name);
  }
  return std::nullopt;
}

}  // namespace

bool may_go_without(const Matching& matching, EntryId id) {
  const KeyEntry& entry = matching.live.entry(id);
  if (id == 0) return false;
  const EntryId parent = matching.saved.find(matching.live.key(entry.parent));
  if (matching.options.predates_annexes && matching.live.vertex(id).is_annex() &&
      !matching.live.vertex(id).traits.optional && parent != kNoId) {
    log_warning(
        formatted("release 0.1.0 never stored {}, so it keeps its live state", quote(entry.key)));
    return true;
  }
  if (!matching.live.vertex(entry.parent).has_as_extra(*entry.edge))
    return matching.live.vertex(id).traits.optional;
  return parent == kNoId ||
         !lacked_attribute(matching.saved.vertex(parent).value, entry.edge->name);
}

std::optional<std::string> misfit_of_object(const Matching& matching, EntryId id, EntryId saved) {
  const Vertex& live = matching.live.vertex(id);
  const Vertex& was = matching.saved.vertex(saved);
  if (auto unmet = live.is_receiver() ? unmet_condition(matching, id, saved) : std::nullopt)
    return unmet;
  if (live.has_role(Role::kLoader) && is_foreign_scheduler(live, was)) {
    return "it was saved from a C++ scheduler, which has only its step_count. Exclude it, read "
           "that count with load, and bring the live scheduler to that step";
  }
  if (live.kind == VertexKind::kValue && live.value.is_none() && live.has_role(Role::kInPlace) &&
      needs_live_object(was)) {
    return formatted(
        "a {} was saved in it, and there is no live one to restore that into. Make "
        "one first, or exclude the key and read its contents with torchcairn.load",
        printable(was.type_name.substr(was.type_name.rfind(' ') + 1)));
  }
  if (live.kind != VertexKind::kComposite || live.traits.makes_objects) return std::nullopt;
  if (was.kind == VertexKind::kComposite) return composite_misfit(was.value, live.value);
  // Parts that are filled in place may also come by their keys alone, as from a flat export.
  if (!was.is_leaf() && !live.is_receiver()) return std::nullopt;
  return formatted("saved {}, live {}", matching.saved.describe(saved), matching.live.describe(id));
}

void warn_of_another_class(const Matching& matching, EntryId id, EntryId saved) {
  const Vertex& was = matching.saved.vertex(saved);
  const Vertex& is = matching.live.vertex(id);
  const bool are_records =
      is.traits.open && (was.kind == VertexKind::kRecord || was.kind == VertexKind::kObject);
  if (!are_records || class_name(was) == class_name(is)) return;
  log_warning(formatted("{} was saved from the class {}, and is restored into the class {}",
                        key_text(matching.live.key(id)), printable(class_name(was)),
                        class_name(is)));
}

void check_attributes(Matching& matching, EntryId id, EntryId saved) {
  if (matching.live.vertex(id).traits.open) return;  // An open record drops its newer attributes.
  for (const EntryId child : matching.live.entry(id).children()) {
    const KeyEntry& entry = matching.live.entry(child);
    const std::string& name = entry.edge->name;
    if (lacked_attribute(matching.saved.vertex(saved).value, name) &&
        matching.saved.child(saved, name) == kNoId &&
        matching.live.selected(child) != Selected::kNo) {
      matching.ledger.status().missing.push_back(entry.key);
    }
  }
}

void match_tensor_attributes(Matching& matching, EntryId id, EntryId saved) {
  const Value& attributes = matching.saved.vertex(saved).value;
  const std::string& key = matching.live.key(id);
  if (!attributes.is_dict() || !matching.live.vertex(id).traits.open) return;
  for (const auto& [name, value] : matching.live.vertex(id).value.items()) {
    if (attributes.find(name) == nullptr &&
        matching.live.selected(join_keys(key, name)) != Selected::kNo)
      matching.ledger.status().missing.push_back(join_keys(key, name));
  }
  Value::Items wanted = attributes.items();
  std::erase_if(wanted, [&](const auto& item) {
    return matching.live.selected(join_keys(key, item.first)) == Selected::kNo;
  });
  matching.results.deliver_attributes(id, Value::dict(std::move(wanted)));
}

void match_extras(Matching& matching, EntryId id, EntryId saved) {
  VertexId extras = kNoId;
  for (const EntryId child : matching.saved.children(saved)) {
    const Edge& edge = *matching.saved.entries()[child].edge;
    if (!matching.saved.vertex(saved).has_as_extra(edge) ||
        matching.live.vertex(id).child(edge.name) != kNoId ||
        matching.saved.selected(child) == Selected::kNo) {
      continue;
    }
    if (extras == kNoId)
      extras = matching.results.graph().add(
          {.kind = VertexKind::kDict, .type_name = std::string(kMatchedType)});
    matching.results.extract_into(extras, child);
  }
  if (extras != kNoId) matching.results.deliver(id, extras);
}

}  // namespace torchcairn
