#include <algorithm>
#include <array>
#include <set>

#include "base/dtype.h"
#include "base/language.h"
#include "base/limits.h"
#include "base/text.h"
#include "graph/exclusion.h"
#include "graph/fit.h"
#include "graph/keyed.h"
#include "graph/marks.h"
#include "match/matcher.h"

namespace torchcairn {
namespace {

bool is_counter(const Vertex& vertex) { return vertex.type_name == kSaveCounterType; }

// By the edge's own vertex, which for per-rank state is not the entry's.
bool is_independent(const Graph& live, const KeyEntry& entry) {
  return live.vertices[entry.edge->child].traits.independent;
}

bool is_list_value(const Vertex& vertex) {
  return vertex.kind == VertexKind::kValue && vertex.value.kind() == Value::Kind::kList;
}

bool has_no_items(const Graph& graph, const Vertex& vertex) {
  return std::ranges::all_of(
      vertex.children, [&](const Edge& edge) { return graph.vertices[edge.child].is_annex(); });
}

// Whether a live value or plain container may become what was saved.
bool can_become(const Vertex& live, const Vertex& saved) {
  if (live.is_receiver() || (live.kind == VertexKind::kValue && live.value.is_none())) return true;
  if (live.kind == VertexKind::kTensor) return true;  // A fixed one, which has a better reason.
  if (saved.kind == VertexKind::kValue) return true;
  if (live.is_mapping() || live.value.is_dict()) return saved.is_mapping();
  return (live.is_sequence() || is_list_value(live)) &&
         (saved.is_sequence() || saved.type_name == kNumbersType);
}

}  // namespace

Matcher::Matcher(const Graph& saved, const Graph& live, const OptimizerParameters& parameters,
                 const MatchOptions& options)
    : live_(live),
      parameters_(parameters),
      options_(options),
      ranks_(saved, live, options),
      live_entries_(
          walk_keys(live, {.choose_rank = std::bind_front(&RankChoice::choose_live, &ranks_)})),
      saved_(saved, options.selection, renames_by_name(saved),
             {.choose_rank =
                  std::bind_front(&RankChoice::choose_saved, &ranks_, std::cref(live_entries_))}),
      live_selection_(saved_.renames().apply(options.selection)),
      extractor_(
          saved_, match_.results,
          [this](EntryId id) {
            mark_used(id);
            if (!is_counter(saved_.vertex(id))) match_.status.restored.push_back(saved_.name(id));
          },
          std::bind_front(&Matcher::treatment_of, this)),
      used_vertices_(saved.vertices.size()),
      used_tensors_(saved.tensors.size()),
      fills_(live.tensors.size()),
      delivered_(live.vertices.size()),
      nesting_(live_entries_.size()) {}

Match Matcher::run() && {
  leave_alone_what_cannot_be_had();
  std::vector<bool> covered(live_entries_.size());
  for (EntryId id = 0; id < live_entries_.size(); ++id) {
    const KeyEntry& entry = live_entries_[id];
    if (id > 0) nesting_[id] = nesting_[entry.parent];
    const bool is_inside = id > 0 && covered[entry.parent] && !is_independent(live_, entry);
    covered[id] = is_inside ? visit_inside_receiver(id) : visit(id);
  }
  // Ordinary tensors first: they have no other way to be restored than in place.
  finish_tensors();
  // An optimizer may find that other objects cannot be restored.
  for (const EntryId id : optimizer_entries_) match_optimizer(id);
  for (const auto& [id, saved] : whole_entries_) match_whole(id, saved);
  for (const auto& [id, saved] : open_entries_) match_extras(id, saved);
  for (const EntryId id : missing_entries_) {
    // Something shared needs only one of its keys to be saved.
    if (!delivered_[live_entries_[id].vertex])
      match_.status.missing.push_back(live_entries_[id].key);
  }
  finish_unused();
  pass_over_transient_buffers();
  tidy_status(match_.status);
  find_tensor_keys();
  order_deliveries();
  warn_of_lost_differences();
  find_idle_exclusions();
  return std::move(match_);
}

EntryId Matcher::find_live(std::string_view key) {
  if (live_by_key_.empty()) {
    for (EntryId id = 0; id < live_entries_.size(); ++id) live_by_key_[live_entries_[id].key] = id;
  }
  const auto found = live_by_key_.find(key);
  return found == live_by_key_.end() ? kNoId : found->second;
}

TensorId Matcher::live_tensor(std::string_view key) {
  const EntryId id = find_live(key);
  return id == kNoId ? kNoId : live_vertex(id).tensor;
}

Selected Matcher::live_selected(std::string_view key) const {
  if (is_left_alone(key)) return Selected::kNo;
  if (is_under(key, options_.within)) return live_selection_.of(key);
  return is_under(options_.within, key) ? Selected::kPartly : Selected::kNo;
}

Selected Matcher::live_selected(EntryId id) const {
  const std::string& key = live_entries_[id].key;
  const Selected selected = live_selected(key);
  if (selected != Selected::kPartly || !live_vertex(id).is_leaf()) return selected;
  const bool is_taken = is_under(key, options_.within) && live_selection_.takes_leaf(key);
  return is_taken ? Selected::kWholly : Selected::kNo;
}

void Matcher::leave_alone(const std::string& key) { left_alone_.insert(key); }

bool Matcher::is_left_alone(std::string_view key) const {
  for (; !left_alone_.empty(); key = parent_key(key)) {
    if (left_alone_.contains(key)) return true;
    if (key.empty()) break;
  }
  return false;
}

void Matcher::leave_alone_what_cannot_be_had() {
  for (const auto& [key, reason] : ranks_.left_alone()) {
    leave_alone(key);
    if (!reason.empty()) mismatch(key, reason);
  }
  for (EntryId id = 0; id < saved_.entries().size(); ++id) {
    if (saved_.vertex(id).type_name != kRefusedType) continue;
    const bool is_wanted =
        saved_.selected(id) != Selected::kNo && live_selected(saved_.name(id)) != Selected::kNo;
    leave_alone(saved_.name(id));
    if (is_wanted) mismatch(saved_.name(id), std::string(kLeftOutOfSave));
  }
}

// Without a final dot, as the selection has them.
void Matcher::find_idle_exclusions() {
  std::vector<std::string>& idle = match_.idle_exclusions;
  if (options_.selection.exclusions().empty()) return;
  idle = idle_prefixes(options_.selection.exclusions(), saved_.graph(), saved_.entries());
  std::vector<std::string> names = idle;
  for (const std::string& prefix : idle) names.push_back(saved_.renames().apply(prefix));
  names = idle_prefixes(names, live_, live_entries_, Growth::kExpected);
  std::erase_if(idle, [&](const std::string& prefix) {
    return !std::ranges::binary_search(names, prefix) ||
           !std::ranges::binary_search(names, saved_.renames().apply(prefix));
  });
}

Renames Matcher::renames_by_name(const Graph& saved) const {
  const Vertex& root = saved.vertices[kRoot];
  if (!options_.by_name || root.type_name != kFlatType || !options_.renames.empty()) {
    return options_.renames;
  }
  std::set<std::string_view> live_keys;
  std::multimap<std::string_view, std::string_view> keys_by_name;
  for (const KeyEntry& entry : live_entries_) {
    live_keys.insert(entry.key);
    if (entry.edge == nullptr || live_.vertices[entry.vertex].kind != VertexKind::kTensor) continue;
    keys_by_name.emplace(entry.edge->name, entry.key);
  }
  // A name that two modules have stays unmatched: a guess could fill the wrong one.
  std::map<std::string, std::string> rules;
  for (const Edge& edge : root.children) {
    if (live_keys.contains(edge.name) || keys_by_name.count(edge.name) != 1) continue;
    const std::string_view key = keys_by_name.find(edge.name)->second;
    if (root.child(key) == kNoId) rules[edge.name] = key;
  }
  return Renames(rules);
}

bool Matcher::visit(EntryId id) {
  const Vertex& vertex = live_vertex(id);
  const std::string& key = live_entries_[id].key;
  if (live_selected(id) == Selected::kNo) return true;
  if (!is_under(key, options_.within)) return false;

  const EntryId saved = saved_.find(key);
  if (saved == kNoId && may_go_without(id)) return true;
  if (vertex.is_receiver() && saved != kNoId && !meets_conditions(id, saved)) return true;
  if (vertex.has_role(Role::kLoader) && saved != kNoId && is_foreign_scheduler(id, saved))
    return true;
  if (vertex.kind == VertexKind::kComposite && !vertex.traits.makes_objects &&
      !fits_composite(id, saved))
    return true;
  if (saved != kNoId) warn_of_another_class(id, saved);
  if (saved != kNoId && vertex.is_annex()) check_attributes(id, saved);
  if (is_matched_as_optimizer(id, saved)) {
    optimizer_entries_.push_back(id);
  } else if (vertex.kind == VertexKind::kTensor && vertex.has_role(Role::kInPlace)) {
    match_tensor(id, saved);  // One with another role cannot be filled, only replaced.
  } else if (vertex.is_leaf() || vertex.is_receiver() || is_replaced_whole(id, saved)) {
    whole_entries_.emplace_back(id, saved);
  } else {
    if (vertex.traits.open && saved != kNoId) open_entries_.emplace_back(id, saved);
    return false;
  }
  return true;
}

// Holds nothing that is restored in place.
bool Matcher::is_plain(VertexId id, size_t depth) {
  const Vertex& vertex = live_.vertices[id];
  if (vertex.is_receiver() || vertex.traits.attachable || vertex.traits.identity ||
      depth > kMaxGraphDepth)
    return false;
  if (vertex.kind == VertexKind::kValue) return true;
  constexpr std::array kOfNames = {VertexKind::kDict, VertexKind::kRecord, VertexKind::kObject};
  if (!vertex.is_sequence() && std::ranges::count(kOfNames, vertex.kind) == 0) return false;
  if (const auto [known, is_new] = plain_.emplace(id, false); !is_new) return known->second;
  const bool plain = std::ranges::all_of(vertex.children, [&](const Edge& edge) {
    return vertex.has_as_extra(edge) || live_.vertices[edge.child].is_annex() ||
           is_plain(edge.child, depth + 1);
  });
  return plain_[id] = plain;
}

// Plain containers are matched item by item where that can work, so that references into them
// stay good. A history that has grown, or a tuple, is replaced instead.
bool Matcher::is_replaced_whole(EntryId id, EntryId saved) {
  const Vertex& vertex = live_vertex(id);
  if (saved == kNoId || vertex.has_role(Role::kFixed) || (id == 0 && vertex.is_mapping()))
    return false;
  const bool is_empty = has_no_items(live_, vertex);
  if (saved_.selected(saved) != Selected::kWholly && !is_empty) return false;
  const Vertex& other = saved_.vertex(saved);
  if (!can_become(vertex, other)) return false;
  const bool is_rearranged = is_arranged_otherwise(vertex, other);
  if (!is_plain(live_entries_[id].vertex)) return is_rearranged && is_keyed(vertex);
  if (is_empty && has_no_items(saved_.graph(), other) && !other.is_leaf()) return false;
  return is_rearranged || is_empty || vertex.has_role(Role::kImmutable) || other.is_leaf() ||
         (vertex.is_sequence() && vertex.children.size() != other.children.size());
}

void Matcher::match_tensor(EntryId id, EntryId saved) {
  const std::string& key = live_entries_[id].key;
  const TensorId live = live_vertex(id).tensor;
  if (saved == kNoId ||
      (!saved_.vertex(saved).is_leaf() && saved_.vertex(saved).children.empty())) {
    tensor_entries_.push_back(id);
    return;
  }
  mark_all_used(saved);
  const TensorId source = saved_.vertex(saved).tensor;
  if (source == kNoId) {
    mismatch(key, formatted("saved {}, live {}", saved_.describe(saved),
                            live_.describe(live_entries_[id].vertex)));
    return;
  }
  const TensorSpec& spec = saved_.graph().tensors[source];
  const bool casts = options_.cast || (options_.casts_floats && is_floating(spec.dtype) &&
                                       is_floating(live_.tensors[live].dtype));
  if (std::optional<std::string> reason = misfit(spec, live_.tensors[live], casts)) {
    mismatch(key, std::move(*reason));
    return;
  }
  if (options_.clashes.contains(live)) {
    mismatch(key, std::string(kMemoryConflict));
    return;
  }
  tensor_entries_.push_back(id);
  match_tensor_attributes(id, saved);

  Fill& fill = fills_[live];
  const auto is_per_rank = [&](EntryId entry) { return saved_.entries()[entry].per_rank; };
  if (fill.source == kNoId || (is_per_rank(saved) && !is_per_rank(fill.source))) {
    fill.source = saved;
    return;
  }
  const TensorId other = saved_.vertex(fill.source).tensor;
  if (other == source || is_per_rank(saved) != is_per_rank(fill.source)) return;
  const TensorSpec& other_spec = saved_.graph().tensors[other];
  if (spec.dtype != other_spec.dtype || spec.shape != other_spec.shape ||
      !options_.same_contents(source, other)) {
    fill.conflicting = true;
  }
}

void Matcher::finish_tensors() {
  for (const EntryId id : tensor_entries_) {
    const std::string& key = live_entries_[id].key;
    const TensorId live = live_vertex(id).tensor;
    Fill& fill = fills_[live];
    if (fill.source == kNoId && live_vertex(id).type_name == kTransient) {
      mismatch(key, std::string(kStaysOnMeta));
      continue;
    }
    if (fill.source == kNoId) {
      match_.status.missing.push_back(key);
      if (!live_.tensors[live].traits.unshaped)
        match_.status.shapes[key] = live_.tensors[live].shape;
      continue;
    }
    if (fill.conflicting) {
      mismatch(key, std::string(kTieConflict));
      continue;
    }
    const TensorSpec& spec = live_.tensors[live];
    const TensorId source = saved_.vertex(fill.source).tensor;
    if (fill.read == kNoId) {
      const auto destination = spec.traits.unallocated ? Destination::kLike : Destination::kInPlace;
      fill.read = add_read({source, live, destination, spec.dtype, is_allocated_as_saved(live)});
    }
    if (spec.traits.unallocated) deliver(id, match_.results.add_tensor_vertex(fill.read));
    if (spec.dtype != saved_.graph().tensors[source].dtype) match_.status.cast.push_back(key);
    match_.status.restored.push_back(key);
  }
}

void Matcher::match_whole(EntryId id, EntryId saved) {
  const Vertex& vertex = live_vertex(id);
  const std::string& key = live_entries_[id].key;
  if (is_left_alone(key)) return;
  if (saved != kNoId && !can_become(vertex, saved_.vertex(saved))) {
    mark_all_used(saved);
    mismatch(key, formatted("saved {}, live {}. Wrap it in Value to take whatever was saved",
                            saved_.describe(saved), live_.describe(live_entries_[id].vertex)));
    return;
  }
  if (saved != kNoId && vertex.has_role(Role::kFixed)) {
    mark_all_used(saved);
    if (saved_.vertex(saved).kind == VertexKind::kValue &&
        saved_.vertex(saved).value == vertex.value) {
      match_.status.restored.push_back(key);
      return;
    }
    mismatch(
        key,
        formatted("saved {}, but {}", saved_.describe(saved),
                  spelt("it sits in a tuple or a temporary, where nothing can be assigned. Put it "
                        "in a dict or list, or wrap it in Value",
                        "it is a constant. Pass a pointer to a variable, as in &epoch")));
    return;
  }
  if (saved != kNoId && !spares_unselected(id, saved_.vertex(saved))) {
    mark_all_used(saved);
    return;
  }
  if (saved != kNoId && conflicts_with_other_key(id, saved)) {
    mark_all_used(saved);
    mismatch(key, "it is the same live object as another key's, but their saved values differ");
    return;
  }
  receiver_ = &vertex;
  const VertexId result = vertex.has_role(Role::kFixed) ? kNoId : extract_for(id, saved);
  receiver_ = nullptr;
  if (result != kNoId) {
    keep_unselected(id, result);
    deliver(id, result);
  } else if (!is_counter(vertex) &&
             (vertex.kind != VertexKind::kModule || !vertex.children.empty())) {
    missing_entries_.push_back(id);
  }
}

bool Matcher::conflicts_with_other_key(EntryId id, EntryId saved) {
  const VertexId source = saved_.entries()[saved].vertex;
  const VertexId first = whole_sources_.emplace(live_entries_[id].vertex, source).first->second;
  return first != source &&
         !(saved_.vertex(saved).is_leaf() && same_leaf(saved_.graph(), first, source));
}

VertexId Matcher::extract_for(EntryId id, EntryId saved) {
  const Vertex& vertex = live_vertex(id);
  const std::string& key = live_entries_[id].key;
  const auto place = std::bind_front(&Matcher::place_for_receiver, this);
  const auto children = live_entries_[id].children();
  const bool is_flat =
      vertex.kind == VertexKind::kModule || std::ranges::any_of(children, [&](EntryId child) {
        return is_independent(live_, live_entries_[child]);
      });
  if (saved != kNoId && (saved_.vertex(saved).is_leaf() || !is_flat) &&
      !saved_.renames().reshapes(saved_.entries()[saved].key, key)) {
    return extractor_.extract(saved, place);
  }
  // The keys lie inside a saved module, or were brought together by renaming.
  const bool takes_subtree = vertex.is_receiver() || vertex.value.is_none();
  std::vector<EntryId> units = takes_subtree ? saved_.flat_entries(key) : std::vector<EntryId>();
  std::erase_if(units, [&](EntryId unit) {
    return is_counter(saved_.vertex(unit)) || is_left_alone(saved_.name(unit));
  });
  for (const EntryId child : children) {
    if (!is_independent(live_, live_entries_[child])) continue;
    std::erase_if(
        units, [&](EntryId unit) { return is_under(saved_.name(unit), live_entries_[child].key); });
  }
  if (units.empty() && (!is_flat || saved == kNoId)) return kNoId;
  const VertexId flat =
      match_.results.add({.kind = VertexKind::kModule, .value = saved_.module_versions(key)});
  for (const EntryId unit : units) {
    const VertexId child = extractor_.extract(unit, place);
    match_.results.link(flat, std::string(relative_key(saved_.name(unit), key)), child);
  }
  return flat;
}

// A receiver may keep or rearrange what it is given, so it gets tensors of its own.
TensorId Matcher::place_for_receiver(EntryId saved) {
  const TensorId source = saved_.vertex(saved).tensor;
  const TensorSpec& spec = saved_.graph().tensors[source];
  const EntryId twin = find_live(saved_.name(saved));
  const TensorId live = twin == kNoId ? kNoId : live_vertex(twin).tensor;
  if (live == kNoId) return add_read({source, kNoId, Destination::kNew, spec.dtype});
  if (live_vertex(twin).traits.resizable) {
    if (const auto read = try_in_place(saved, live)) return *read;
  }
  const bool alike = spec.shape == live_.tensors[live].shape;
  const TensorRead read{source, live, alike ? Destination::kLike : Destination::kBeside,
                        spec.dtype};
  if (alike && is_in_module(twin) && !live_.tensors[live].traits.overlapping) {
    if (options_.clashes.contains(live)) mismatch(saved_.name(saved), std::string(kMemoryConflict));
    // The module itself finds tied tensors whose saved values differ.
    if (fills_[live].source == kNoId && copied_in_.insert(live).second)
      match_.copied_in.push_back(read);
  }
  return add_read(read);
}

bool Matcher::is_in_module(EntryId id) const {
  if (id == 0) return false;
  const Vertex& parent = live_vertex(live_entries_[id].parent);
  return parent.kind == VertexKind::kModule && parent.traits.identity;
}

// A live order other than the default was asked for.
bool Matcher::is_allocated_as_saved(TensorId live) const {
  return live_.tensors[live].traits.unallocated && is_row_major(live_.tensors[live].order);
}

std::optional<TensorId> Matcher::try_in_place(EntryId saved, TensorId live) {
  if (live == kNoId) return std::nullopt;
  const TensorId source = saved_.vertex(saved).tensor;
  const TensorSpec& spec = saved_.graph().tensors[source];
  const TensorSpec& target = live_.tensors[live];
  if (spec.shape != target.shape || spec.dtype != target.dtype || target.traits.unallocated ||
      target.traits.overlapping || options_.clashes.contains(live)) {
    return std::nullopt;
  }
  Fill& fill = fills_[live];
  if (fill.source == kNoId && !target.traits.aliased)
    fill = {saved, add_read({source, live, Destination::kInPlace, spec.dtype})};
  const bool gets_this = fill.read != kNoId && match_.reads[fill.read].saved == source;
  return gets_this ? std::optional(fill.read) : std::nullopt;
}

TensorId Matcher::add_read(const TensorRead& read) {
  const auto id = static_cast<TensorId>(match_.reads.size());
  if (read.destination != Destination::kInPlace) {
    if (const auto [known, is_new] = new_tensors_.emplace(read, id); !is_new) return known->second;
  }
  match_.reads.push_back(read);
  match_.results.add_tensor({read.dtype, read.dtype, saved_.graph().tensors[read.saved].shape});
  return id;
}

void Matcher::mark_used(EntryId saved) {
  used_vertices_[saved_.entries()[saved].vertex] = true;
  if (saved_.vertex(saved).tensor != kNoId) used_tensors_[saved_.vertex(saved).tensor] = true;
}

void Matcher::mark_all_used(EntryId saved) {
  mark_used(saved);
  for (const EntryId child : saved_.entries()[saved].children()) mark_all_used(child);
}

void Matcher::mismatch(const std::string& key, std::string reason) {
  match_.status.reasons.emplace(key, std::move(reason));
}

void Matcher::deliver(EntryId id, VertexId result) {
  const VertexId vertex = live_entries_[id].vertex;
  if (delivered_[vertex]) return;
  match_.deliveries.push_back({vertex, result, live_entries_[id].key});
  delivered_entries_.push_back(id);
  delivered_[vertex] = true;
}

void Matcher::finish_unused() {
  std::vector<bool> is_optional(saved_.entries().size());
  for (EntryId id = 0; id < saved_.entries().size(); ++id) {
    const Vertex& vertex = saved_.vertex(id);
    const std::string& name = saved_.name(id);
    is_optional[id] = (id > 0 && is_optional[saved_.entries()[id].parent]) ||
                      (vertex.is_optional_annex() && !lists_all_attributes(vertex.value));
    if (!vertex.is_leaf() || used_vertices_[saved_.entries()[id].vertex] || is_counter(vertex) ||
        is_optional[id] || is_left_alone(name) ||
        (vertex.tensor != kNoId && used_tensors_[vertex.tensor]) ||
        saved_.selected(id) != Selected::kWholly || !is_under(name, options_.within)) {
      continue;
    }
    // Renaming can bring equal values together under one key.
    if (const EntryId twin = saved_.find(name);
        saved_.vertex(twin).is_leaf() && used_vertices_[saved_.entries()[twin].vertex])
      continue;
    match_.status.unused.push_back(name);
    if (vertex.tensor != kNoId)
      match_.status.shapes[name] = saved_.graph().tensors[vertex.tensor].shape;
    std::string_view above = name;
    while (!above.empty() && find_live(above) == kNoId) above = parent_key(above);
    const EntryId holder = find_live(above);
    if (holder != kNoId && live_vertex(holder).traits.attachable)
      match_.status.pending.push_back(name);
  }
}

Match match(const Graph& saved, const Graph& live, const OptimizerParameters& parameters,
            const MatchOptions& options) {
  return Matcher(saved, live, parameters, options).run();
}

void tidy_status(Status& status) {
  status.mismatched.clear();
  for (const auto& [key, reason] : status.reasons) status.mismatched.push_back(key);
  for (auto* keys :
       {&status.restored, &status.missing, &status.unused, &status.pending, &status.cast}) {
    std::ranges::sort(*keys);
    keys->erase(std::ranges::unique(*keys).begin(), keys->end());
  }
}

}  // namespace torchcairn
