// What matching does about objects: those inside receivers, those with more than they declare,
// composite tensors, and the order in which all get their results.
#include <algorithm>
#include <numeric>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "graph/fit.h"
#include "graph/keyed.h"
#include "graph/marks.h"
#include "match/matcher.h"

namespace torchcairn {
namespace {

enum class Phase : uint8_t {
  kAllocations,
  kValues,
  kAllocatingModules,  // An optimizer puts its slots where it finds the parameters.
  kOptimizers,
  kObjects,
  kAnnexes,
  kGenerators
};

bool allocates_as_it_loads(const Graph& live, const Vertex& vertex) {
  return vertex.kind == VertexKind::kModule && vertex.has_role(Role::kLoader) &&
         std::ranges::any_of(vertex.children, [&](const Edge& edge) {
           const TensorId tensor = live.vertices[edge.child].tensor;
           return tensor != kNoId && live.tensors[tensor].traits.unallocated;
         });
}

Phase phase_of(const Vertex& vertex) {
  if (vertex.has_role(Role::kGenerator)) return Phase::kGenerators;
  if (vertex.is_annex()) return Phase::kAnnexes;
  if (vertex.has_role(Role::kLoader)) return Phase::kObjects;
  if (vertex.kind == VertexKind::kComposite) return Phase::kAllocations;
  if (vertex.is_receiver()) return Phase::kValues;
  if (vertex.kind == VertexKind::kOptimizer) return Phase::kOptimizers;
  return vertex.kind == VertexKind::kTensor ? Phase::kAllocations : Phase::kValues;
}

constexpr std::string_view kOrderedDictType = "collections.OrderedDict";

// Without its module, since classes move.
std::string class_name(const Vertex& record) {
  return record.type_name.substr(record.type_name.find_last_of(". ") + 1);
}

}  // namespace

// Where no object was saved, the receiver gets what was.
bool Matcher::visit_inside_receiver(EntryId id) {
  if (!live_vertex(id).traits.identity) return true;
  const EntryId saved = saved_.find(live_entries_[id].key);
  if (saved == kNoId) return !live_vertex(id).is_annex() || visit(id);
  // There was no object, as opposed to one whose state is None.
  if (const Vertex& was = saved_.vertex(saved); was.kind == VertexKind::kValue &&
                                                was.value.is_none() &&
                                                !was.type_name.starts_with(kStateOfType))
    return true;
  kept_.insert(saved);
  ++nesting_[id];
  return visit(id);
}

Extractor::Treatment Matcher::treatment_of(EntryId saved) {
  const Vertex& vertex = saved_.vertex(saved);
  if (receiver_ != nullptr && receiver_->type_name == kCarrierType) return {};
  if (vertex.is_annex()) {  // Only an immutable one, or that of a new dict, comes with its parent.
    if (const EntryId twin = find_live(saved_.name(saved)); twin != kNoId)
      return {.is_copied =
                  live_vertex(twin).is_annex() && live_vertex(twin).has_role(Role::kImmutable)};
    const EntryId parent = saved_.entries()[saved].parent;
    const EntryId owner = find_live(saved_.name(parent));
    if (receiver_ != nullptr && receiver_->traits.makes_objects) return {};
    return {.is_copied = lists_all_attributes(vertex.value) &&
                         saved_.vertex(parent).kind == VertexKind::kDict &&
                         (owner == kNoId || live_vertex(owner).is_leaf())};
  }
  // A live PerRank makes its own sense of a vertex that has nothing for this rank.
  const bool lacks_rank = vertex.kind == VertexKind::kPerRank && saved_.children(saved).empty() &&
                          !vertex.type_name.empty();
  if (!lacks_rank && !kept_.contains(saved) && !is_left_alone(saved_.name(saved))) return {};
  const EntryId twin = find_live(saved_.name(saved));
  return {.is_copied = false, .kept = twin == kNoId ? kNoId : live_entries_[twin].vertex};
}

EntryId Matcher::find_partly_selected(const std::string& key) {
  return live_selected(key) == Selected::kPartly ? find_live(key) : kNoId;
}

void Matcher::keep_unselected(EntryId id, VertexId result) {
  if (id == kNoId || live_selected(id) != Selected::kPartly) return;
  // A module keeps what its state dict lacks, and parts of two tensors make none.
  const Vertex& vertex = match_.results.vertices[result];
  if (vertex.is_leaf() || vertex.kind == VertexKind::kComposite ||
      (live_vertex(id).kind == VertexKind::kModule && live_vertex(id).traits.identity)) {
    return;
  }
  for (const EntryId child : live_entries_[id].children()) keep_if_unselected(child, result);
}

bool Matcher::spares_unselected(EntryId id, const Vertex& saved) {
  const auto is_whole = [&](EntryId child) { return live_selected(child) == Selected::kWholly; };
  if (!saved.is_leaf() || std::ranges::all_of(live_entries_[id].children(), is_whole)) return true;
  mismatch(live_entries_[id].key, "it was saved as one value, so no part of it can be left out");
  return false;
}

void Matcher::keep_if_unselected(EntryId child, VertexId parent_result) {
  const KeyEntry& entry = live_entries_[child];
  if (live_selected(child) == Selected::kWholly || live_vertex(child).is_annex()) return;
  Graph& results = match_.results;
  if (const VertexId result = results.vertices[parent_result].child(entry.edge->name);
      result != kNoId) {
    if (live_selected(entry.key) == Selected::kPartly &&
        spares_unselected(child, results.vertices[result])) {
      keep_unselected(child, result);
      return;
    }
    // After a rename, an exclusion may name only the live key.
    std::erase_if(results.vertices[parent_result].children,
                  [&](const Edge& edge) { return edge.name == entry.edge->name; });
  }
  Edge edge = *entry.edge;
  edge.child = results.add({.value = entry.vertex, .type_name = std::string(kKeptType)});
  std::vector<Edge>& edges = results.vertices[parent_result].children;
  const size_t position = child - live_entries_[entry.parent].first_child;
  edges.insert(edges.begin() + std::ptrdiff_t(std::min(position, edges.size())), std::move(edge));
}

// The class may have been renamed, so another is no mismatch.
void Matcher::warn_of_another_class(EntryId id, EntryId saved) const {
  const Vertex& was = saved_.vertex(saved);
  const Vertex& is = live_vertex(id);
  const bool are_records =
      is.traits.open && (was.kind == VertexKind::kRecord || was.kind == VertexKind::kObject);
  if (!are_records || class_name(was) == class_name(is)) return;
  log_warning(formatted("{} was saved from the class {}, and is restored into the class {}",
                        key_text(live_entries_[id].key), printable(class_name(was)),
                        class_name(is)));
}

// Whether matching by name would lose an order that matters, or which tensor an item belongs to.
bool Matcher::is_arranged_otherwise(const Vertex& live, const Vertex& saved) const {
  if (is_keyed(live) && is_keyed(saved)) {
    return std::ranges::any_of(saved.value.items(), [&](const auto& item) {
      return item.second.type() == kTensorKey && saved_.renames().apply(item.first) != item.first;
    });
  }
  return live.type_name == kOrderedDictType && saved.type_name == kOrderedDictType &&
         !std::ranges::equal(live.children, saved.children, {}, &Edge::name, &Edge::name) &&
         live.children.size() == saved.children.size() &&
         std::ranges::all_of(live.children, [&](const Edge& edge) {
           return live_.vertices[edge.child].tensor == kNoId && saved.child(edge.name) != kNoId;
         });
}

bool Matcher::may_go_without(EntryId id) const {
  const KeyEntry& entry = live_entries_[id];
  if (id == 0) return false;
  const EntryId parent = saved_.find(live_entries_[entry.parent].key);
  if (options_.predates_annexes && live_vertex(id).is_annex() && !live_vertex(id).traits.optional &&
      parent != kNoId) {
    log_warning(
        formatted("release 0.1.0 never stored {}, so it keeps its live state", quote(entry.key)));
    return true;
  }
  if (!live_vertex(entry.parent).has_as_extra(*entry.edge)) return live_vertex(id).traits.optional;
  return parent == kNoId || !lacked_attribute(saved_.vertex(parent).value, entry.edge->name);
}

// An annex is handed all that was saved, so nothing else would notice what it lacks.
void Matcher::check_attributes(EntryId id, EntryId saved) {
  if (live_vertex(id).traits.open) return;  // An open record drops its newer attributes.
  for (const EntryId child : live_entries_[id].children()) {
    const KeyEntry& entry = live_entries_[child];
    const std::string& name = entry.edge->name;
    if (lacked_attribute(saved_.vertex(saved).value, name) && saved_.child(saved, name) == kNoId &&
        live_selected(child) != Selected::kNo) {
      match_.status.missing.push_back(entry.key);
    }
  }
}

// The value of a tensor's vertex is a dict of the attributes of its subclass.
void Matcher::match_tensor_attributes(EntryId id, EntryId saved) {
  const Value& attributes = saved_.vertex(saved).value;
  const std::string& key = live_entries_[id].key;
  if (!attributes.is_dict() || !live_vertex(id).traits.open) return;
  for (const auto& [name, value] : live_vertex(id).value.items()) {
    if (attributes.find(name) == nullptr && live_selected(join_keys(key, name)) != Selected::kNo)
      match_.status.missing.push_back(join_keys(key, name));
  }
  Value::Items wanted = attributes.items();
  std::erase_if(wanted, [&](const auto& item) {
    return live_selected(join_keys(key, item.first)) == Selected::kNo;
  });
  const VertexId result = match_.results.add_value(Value::dict(std::move(wanted)));
  match_.deliveries.push_back({live_entries_[id].vertex, result, key});
  delivered_entries_.push_back(id);
}

// On either side: a buffer that one side makes for itself is neither missing nor unused.
void Matcher::pass_over_transient_buffers() {
  Status& status = match_.status;
  if (status.missing.empty() && status.unused.empty()) return;
  const auto is_transient = [](const auto& item) { return item.second == Value(kTransient); };
  std::set<std::string> saved;
  std::set<std::string> live;
  for (const auto& item : saved_.module_versions("").items()) {
    if (is_transient(item)) saved.insert(item.first);
  }
  for (const KeyEntry& entry : live_entries_) {
    const Vertex& vertex = live_.vertices[entry.vertex];
    if (vertex.kind != VertexKind::kModule || !vertex.value.is_dict()) continue;
    for (const auto& item : vertex.value.items()) {
      if (is_transient(item)) live.insert(join_keys(entry.key, item.first));
    }
  }
  std::erase_if(status.missing, [&](const std::string& key) {
    const TensorId tensor = saved.contains(key) ? live_tensor(key) : kNoId;
    return tensor != kNoId && live_.tensors[tensor].traits.buffer &&
           !live_.tensors[tensor].traits.unallocated;
  });
  for (auto* keys : {&status.unused, &status.pending})
    std::erase_if(*keys, [&](const std::string& key) { return live.contains(key); });
}

// One that loads its own state may know what to do with another form.
bool Matcher::is_matched_as_optimizer(EntryId id, EntryId saved) const {
  if (!parameters_.contains(live_entries_[id].vertex)) return false;
  return !live_vertex(id).is_receiver() ||
         (saved != kNoId && saved_.child(saved, "state") != kNoId &&
          saved_.child(saved, "param_groups") != kNoId);
}

// Python's schedulers take any dict for their attributes, and would go on from step 0.
bool Matcher::is_foreign_scheduler(EntryId id, EntryId saved) {
  const Vertex& was = saved_.vertex(saved);
  const auto is_its = [](const Edge& it) {
    return it.name == "step_count" || it.name == "archive";
  };
  const Vertex& is = live_vertex(id);
  if (!was.type_name.empty() || was.child("step_count") == kNoId ||
      !std::ranges::all_of(was.children, is_its) || is.child("step_count") != kNoId ||
      !is.type_name.starts_with(kStateOfType) ||
      (is.child("last_epoch") == kNoId && class_name(is).find("Scheduler") == std::string::npos))
    return false;
  mark_all_used(saved);
  mismatch(
      live_entries_[id].key,
      "it was saved from a C++ scheduler, which has only its step_count. Exclude it, read that "
      "count with load, and bring the live scheduler to that step");
  return true;
}

bool Matcher::meets_conditions(EntryId id, EntryId saved) {
  const VertexId live = live_vertex(id).child(kConditionsName);
  const EntryId stored = live == kNoId ? kNoId : saved_.child(saved, kConditionsName);
  if (stored == kNoId || !live_.vertices[live].is_annex()) return true;
  for (const Edge& edge : live_.vertices[live].children) {
    const Vertex& now = live_.vertices[edge.child];
    const EntryId then = saved_.child(stored, edge.name);
    if (then == kNoId || saved_.vertex(then).value == now.value) continue;
    mark_all_used(saved);
    mismatch(live_entries_[id].key, formatted("saved with {} {}, but there are {}. {}",
                                              saved_.vertex(then).value.to_string(), edge.name,
                                              now.value.to_string(), now.type_name));
    return false;
  }
  return true;
}

void Matcher::warn_of_lost_differences() const {
  const Graph& graph = saved_.graph();
  if (std::ranges::none_of(graph.tensors, &TensorSpec::differed)) return;
  std::vector<std::string> keys;
  for (EntryId id = 0; id < saved_.entries().size(); ++id) {
    const TensorId tensor = saved_.vertex(id).tensor;
    if (tensor != kNoId && graph.tensors[tensor].differed && used_tensors_[tensor])
      keys.push_back(quote(saved_.name(id)));
  }
  if (keys.empty()) return;
  log_warning(
      formatted("an earlier release saved only the lowest rank's of these, though they differed "
                "between the ranks: {}",
                join_first(keys, 10)));
}

// Parts that are filled in place may also come by their keys alone, as from a flat export.
bool Matcher::fits_composite(EntryId id, EntryId saved) {
  const Vertex& live = live_vertex(id);
  if (saved == kNoId) {
    if (live.is_receiver()) missing_entries_.push_back(id);
    return !live.is_receiver();
  }
  const Vertex& vertex = saved_.vertex(saved);
  std::optional<std::string> reason;
  if (vertex.kind == VertexKind::kComposite) {
    reason = composite_misfit(vertex.value, live.value);
  } else if (vertex.is_leaf() || live.is_receiver()) {
    reason = formatted("saved {}, live {}", saved_.describe(saved),
                       live_.describe(live_entries_[id].vertex));
  }
  if (!reason) return true;
  mark_all_used(saved);
  mismatch(live_entries_[id].key, std::move(*reason));
  return false;
}

void Matcher::match_extras(EntryId id, EntryId saved) {
  VertexId extras = kNoId;
  for (const EntryId child : saved_.children(saved)) {
    const Edge& edge = *saved_.entries()[child].edge;
    if (!saved_.vertex(saved).has_as_extra(edge) || live_vertex(id).child(edge.name) != kNoId ||
        saved_.selected(child) == Selected::kNo) {
      continue;
    }
    if (extras == kNoId)
      extras =
          match_.results.add({.kind = VertexKind::kDict, .type_name = std::string(kMatchedType)});
    extractor_.extract_into(extras, child, std::bind_front(&Matcher::place_for_receiver, this));
  }
  if (extras != kNoId) deliver(id, extras);
}

void Matcher::find_tensor_keys() {
  if (std::ranges::none_of(match_.results.vertices, is_keyed)) return;
  const auto by_place = parameters_by_place(parameters_, live_entries_);
  const auto find = [&](const Value::List& key) -> Value {
    for (size_t i = 0; i + 1 < key.size(); ++i) {
      const std::string name = saved_.renames().apply(key[i].as_string());
      if (const auto at = by_place.find(name); at != by_place.end()) return at->second->vertex;
      const EntryId id = find_live(name);
      if (id != kNoId &&
          (live_vertex(id).tensor != kNoId || live_vertex(id).kind == VertexKind::kComposite)) {
        return live_entries_[id].vertex;
      }
    }
    return {};
  };
  for (Vertex& vertex : match_.results.vertices) {
    if (is_keyed(vertex)) replace_tensor_keys(vertex, find);
  }
}

void Matcher::order_deliveries() {
  // What lies inside a receiver has to be restored before the receiver gets it back.
  std::vector<bool> waits(live_entries_.size());
  for (const EntryId id : delivered_entries_) {
    if (live_vertex(id).is_annex()) continue;
    for (EntryId at = live_entries_[id].parent; at != kNoId; at = live_entries_[at].parent)
      waits[at] = true;
  }
  std::vector<Phase> phases;
  phases.reserve(delivered_entries_.size());
  for (const EntryId id : delivered_entries_) {
    const bool is_early = !waits[id] && allocates_as_it_loads(live_, live_vertex(id));
    phases.push_back(is_early ? Phase::kAllocatingModules : phase_of(live_vertex(id)));
  }
  std::vector<size_t> order(match_.deliveries.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) {
    const EntryId id = delivered_entries_[i];
    return std::tuple(phases[i], -nesting_[id], id);
  });
  std::vector<Delivery> ordered;
  ordered.reserve(order.size());
  for (const size_t i : order) ordered.push_back(std::move(match_.deliveries[i]));
  match_.deliveries = std::move(ordered);
}

}  // namespace torchcairn
