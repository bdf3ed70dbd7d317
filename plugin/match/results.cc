#include "match/results.h"

#include <algorithm>
#include <numeric>

#include "graph/keyed.h"
#include "graph/marks.h"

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

}  // namespace

Results::Results(const LiveView& live, SavedView& saved, Ledger& ledger, Reads& reads, Match& match)
    : live_(live),
      saved_(saved),
      ledger_(ledger),
      match_(match),
      extractor_(saved, match.results, std::bind_front(&Ledger::mark_restored, &ledger),
                 std::bind_front(&Results::treatment_of, this)),
      place_for_receiver_(std::bind_front(&Reads::for_receiver, &reads)),
      delivered_(live.graph().vertices.size()) {}

void Results::keep_object(EntryId live, EntryId saved) {
  kept_live_.insert(live);
  kept_saved_.insert(saved);
}

VertexId Results::extract_for(EntryId live, EntryId saved) {
  receiver_ = &live_.vertex(live);
  const VertexId result = extract_whole_or_flat(live, saved);
  receiver_ = nullptr;
  return result;
}

void Results::extract_into(VertexId result, EntryId saved) {
  extractor_.extract_into(result, saved, place_for_receiver_);
}

VertexId Results::extract_whole_or_flat(EntryId live, EntryId saved) {
  const Vertex& vertex = live_.vertex(live);
  const std::string& key = live_.key(live);
  const auto children = live_.entry(live).children();
  const bool is_flat =
      vertex.kind == VertexKind::kModule ||
      std::ranges::any_of(children, [&](EntryId child) { return live_.is_independent(child); });
  if (saved != kNoId && (saved_.vertex(saved).is_leaf() || !is_flat) &&
      !saved_.renames().reshapes(saved_.entries()[saved].key, key)) {
    return extractor_.extract(saved, place_for_receiver_);
  }
  // The keys lie inside a saved module, or were brought together by renaming.
  const bool takes_subtree = vertex.is_receiver() || vertex.value.is_none();
  std::vector<EntryId> units = takes_subtree ? saved_.flat_entries(key) : std::vector<EntryId>();
  std::erase_if(units, [&](EntryId unit) {
    return saved_.vertex(unit).is_save_counter() || live_.is_left_alone(saved_.name(unit));
  });
  for (const EntryId child : children) {
    if (!live_.is_independent(child)) continue;
    std::erase_if(units,
                  [&](EntryId unit) { return is_under(saved_.name(unit), live_.key(child)); });
  }
  if (units.empty() && (!is_flat || saved == kNoId)) return kNoId;
  const VertexId flat =
      match_.results.add({.kind = VertexKind::kModule, .value = saved_.module_versions(key)});
  for (const EntryId unit : units) {
    const VertexId child = extractor_.extract(unit, place_for_receiver_);
    match_.results.link(flat, std::string(relative_key(saved_.name(unit), key)), child);
  }
  return flat;
}

Extractor::Treatment Results::treatment_of(EntryId saved) const {
  const Vertex& vertex = saved_.vertex(saved);
  if (receiver_ != nullptr && receiver_->type_name == kCarrierType) return {};
  if (vertex.is_annex()) {  // Only an immutable one, or that of a new dict, comes with its parent.
    if (const EntryId twin = live_.find(saved_.name(saved)); twin != kNoId)
      return {.is_copied =
                  live_.vertex(twin).is_annex() && live_.vertex(twin).has_role(Role::kImmutable)};
    const EntryId parent = saved_.entries()[saved].parent;
    const EntryId owner = live_.find(saved_.name(parent));
    if (receiver_ != nullptr && receiver_->traits.makes_objects) return {};
    return {.is_copied = lists_all_attributes(vertex.value) &&
                         saved_.vertex(parent).kind == VertexKind::kDict &&
                         (owner == kNoId || live_.vertex(owner).is_leaf())};
  }
  // A live PerRank makes its own sense of a vertex that has nothing for this rank.
  const bool lacks_rank = vertex.kind == VertexKind::kPerRank && saved_.children(saved).empty() &&
                          !vertex.type_name.empty();
  if (!lacks_rank && !kept_saved_.contains(saved) && !live_.is_left_alone(saved_.name(saved)))
    return {};
  const EntryId twin = live_.find(saved_.name(saved));
  return {.is_copied = false, .kept = twin == kNoId ? kNoId : live_.entry(twin).vertex};
}

void Results::keep_unselected(EntryId live, VertexId result) {
  if (live == kNoId || live_.selected(live) != Selected::kPartly) return;
  // A module keeps what its state dict lacks, and parts of two tensors make none.
  const Vertex& vertex = match_.results.vertices[result];
  if (vertex.is_leaf() || vertex.kind == VertexKind::kComposite ||
      (live_.vertex(live).kind == VertexKind::kModule && live_.vertex(live).traits.identity)) {
    return;
  }
  for (const EntryId child : live_.entry(live).children()) keep_if_unselected(child, result);
}

bool Results::spares_unselected(EntryId live, const Vertex& saved) {
  const auto is_whole = [&](EntryId child) { return live_.selected(child) == Selected::kWholly; };
  if (!saved.is_leaf() || std::ranges::all_of(live_.entry(live).children(), is_whole)) return true;
  ledger_.mismatch(live_.key(live), "it was saved as one value, so no part of it can be left out");
  return false;
}

void Results::keep_if_unselected(EntryId child, VertexId parent_result) {
  const KeyEntry& entry = live_.entry(child);
  if (live_.selected(child) == Selected::kWholly || live_.vertex(child).is_annex()) return;
  Graph& results = match_.results;
  if (const VertexId result = results.vertices[parent_result].child(entry.edge->name);
      result != kNoId) {
    if (live_.selected(entry.key) == Selected::kPartly &&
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
  const size_t position = child - live_.entry(entry.parent).first_child;
  edges.insert(edges.begin() + std::ptrdiff_t(std::min(position, edges.size())), std::move(edge));
}

void Results::deliver(EntryId live, VertexId result) {
  if (is_delivered(live)) return;
  match_.deliveries.push_back({live_.entry(live).vertex, result, live_.key(live)});
  delivered_entries_.push_back(live);
  delivered_[live_.entry(live).vertex] = true;
}

void Results::deliver_attributes(EntryId live, Value attributes) {
  const VertexId result = match_.results.add_value(std::move(attributes));
  match_.deliveries.push_back({live_.entry(live).vertex, result, live_.key(live)});
  delivered_entries_.push_back(live);
}

void Results::finish(const OptimizerParameters& parameters) {
  find_tensor_keys(parameters);
  order_deliveries();
}

void Results::find_tensor_keys(const OptimizerParameters& parameters) {
  if (std::ranges::none_of(match_.results.vertices, is_keyed)) return;
  const auto by_place = parameters_by_place(parameters, live_.entries());
  const auto find = [&](const Value::List& key) -> Value {
    for (size_t i = 0; i + 1 < key.size(); ++i) {
      const std::string name = saved_.renames().apply(key[i].as_string());
      if (const auto at = by_place.find(name); at != by_place.end()) return at->second->vertex;
      const EntryId id = live_.find(name);
      if (id != kNoId &&
          (live_.vertex(id).tensor != kNoId || live_.vertex(id).kind == VertexKind::kComposite)) {
        return live_.entry(id).vertex;
      }
    }
    return {};
  };
  for (Vertex& vertex : match_.results.vertices) {
    if (is_keyed(vertex)) replace_tensor_keys(vertex, find);
  }
}

void Results::order_deliveries() {
  // What lies inside a receiver has to be restored before the receiver gets it back.
  std::vector<bool> waits(live_.entries().size());
  for (const EntryId id : delivered_entries_) {
    if (live_.vertex(id).is_annex()) continue;
    for (EntryId at = live_.entry(id).parent; at != kNoId; at = live_.entry(at).parent)
      waits[at] = true;
  }
  std::vector<std::tuple<Phase, int, EntryId>> turns;
  turns.reserve(delivered_entries_.size());
  for (const EntryId id : delivered_entries_) {
    const bool is_early = !waits[id] && allocates_as_it_loads(live_.graph(), live_.vertex(id));
    int nesting = 0;
    for (EntryId at = id; !kept_live_.empty() && at != kNoId; at = live_.entry(at).parent)
      nesting += int{kept_live_.contains(at)};
    turns.emplace_back(is_early ? Phase::kAllocatingModules : phase_of(live_.vertex(id)), -nesting,
                       id);
  }
  std::vector<size_t> order(match_.deliveries.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return turns[i]; });
  std::vector<Delivery> ordered;
  ordered.reserve(order.size());
  for (const size_t i : order) ordered.push_back(std::move(match_.deliveries[i]));
  match_.deliveries = std::move(ordered);
}

}  // namespace torchcairn
