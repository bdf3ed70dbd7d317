// What matching does about objects: those inside receivers, those with more than they declare,
// composite tensors, and the order in which all get their results.
#include <algorithm>
#include <numeric>

#include "base/log.h"
#include "base/text.h"
#include "graph/fit.h"
#include "graph/keyed.h"
#include "graph/matcher.h"

namespace torchcairn {
namespace {

enum class Phase : uint8_t { kAllocations, kValues, kOptimizers, kObjects, kAnnexes, kGenerators };

Phase phase_of(const Node& node) {
  if (node.traits.generator) return Phase::kGenerators;
  if (node.is_annex()) return Phase::kAnnexes;
  if (node.traits.runs_code) return Phase::kObjects;
  if (node.kind == NodeKind::kComposite) return Phase::kAllocations;
  if (node.traits.receiver) return Phase::kValues;
  if (node.kind == NodeKind::kOptimizer) return Phase::kOptimizers;
  return node.kind == NodeKind::kTensor ? Phase::kAllocations : Phase::kValues;
}

}  // namespace

// Where no object was saved, the receiver gets what was.
bool Matcher::visit_inside_receiver(EntryId id) {
  if (!live_node(id).traits.identity) return true;
  const EntryId saved = saved_.find(live_entries_[id].key);
  if (saved == kNoId) return !live_node(id).is_annex() || visit(id);
  if (saved_.node(saved).kind == NodeKind::kValue && saved_.node(saved).value.is_none())
    return true;
  kept_.insert(saved);
  ++nesting_[id];
  return visit(id);
}

Extractor::Treatment Matcher::treatment_of(EntryId saved) const {
  const Node& node = saved_.node(saved);
  if (node.is_annex() || node.type_name == kVaryingType) return Extractor::Treatment::kOmit;
  return kept_.contains(saved) ? Extractor::Treatment::kKeepLive : Extractor::Treatment::kCopy;
}

bool Matcher::may_go_without(EntryId id) const {
  const KeyEntry& entry = live_entries_[id];
  if (id == 0) return false;
  if (live_node(id).is_annex() && !live_node(id).is_optional_annex()) {
    log_warning(
        formatted("the checkpoint has nothing of the optimizers inside {}, so they keep "
                  "their live state",
                  key_text(parent_key(entry.key))));
  }
  return live_node(id).traits.optional || live_node(entry.parent).has_as_extra(*entry.edge);
}

// One that loads its own state may know what to do with another form.
bool Matcher::is_matched_as_optimizer(EntryId id, EntryId saved) const {
  if (!parameters_.contains(live_entries_[id].node)) return false;
  return !live_node(id).traits.receiver ||
         (saved != kNoId && saved_.child(saved, "state") != kNoId &&
          saved_.child(saved, "param_groups") != kNoId);
}

bool Matcher::meets_conditions(EntryId id, EntryId saved) {
  const NodeId live = live_node(id).child(kConditionsName);
  const EntryId stored = live == kNoId ? kNoId : saved_.child(saved, kConditionsName);
  if (stored == kNoId || !live_.nodes[live].is_annex()) return true;
  for (const Edge& edge : live_.nodes[live].children) {
    const Node& now = live_.nodes[edge.child];
    const EntryId then = saved_.child(stored, edge.name);
    if (then == kNoId || saved_.node(then).value == now.value) continue;
    mark_all_used(saved);
    mismatch(live_entries_[id].key, formatted("saved with {} {}, but there are {}. {}",
                                              saved_.node(then).value.to_string(), edge.name,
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
    const TensorId tensor = saved_.node(id).tensor;
    if (tensor != kNoId && graph.tensors[tensor].differed && used_tensors_[tensor])
      keys.push_back(quote(saved_.name(id)));
  }
  if (keys.empty()) return;
  log_warning(
      formatted("these differed between the ranks that saved them, and every rank gets the lowest "
                "one's: {}. {}",
                join_first(keys, 10), kTagAdvice));
}

// Parts that are filled in place may also come by their keys alone, as from a flat export.
bool Matcher::fits_composite(EntryId id, EntryId saved) {
  const Node& live = live_node(id);
  if (saved == kNoId) {
    if (live.traits.receiver) missing_entries_.push_back(id);
    return !live.traits.receiver;
  }
  const Node& node = saved_.node(saved);
  std::optional<std::string> reason;
  if (node.kind == NodeKind::kComposite) {
    reason = composite_misfit(node.value, live.value);
  } else if (node.is_leaf() || live.traits.receiver) {
    reason = formatted("saved {}, live {}", saved_.graph().describe(saved_.entries()[saved].node),
                       live_.describe(live_entries_[id].node));
  }
  if (!reason) return true;
  mark_all_used(saved);
  mismatch(live_entries_[id].key, std::move(*reason));
  return false;
}

void Matcher::match_extras(EntryId id, EntryId saved) {
  NodeId extras = kNoId;
  for (const EntryId child : saved_.children(saved)) {
    const Edge& edge = *saved_.entries()[child].edge;
    if (!saved_.node(saved).has_as_extra(edge) || live_node(id).child(edge.name) != kNoId ||
        saved_.selected(child) == Selected::kNo) {
      continue;
    }
    if (extras == kNoId)
      extras =
          match_.results.add({.kind = NodeKind::kDict, .type_name = std::string(kMatchedType)});
    extractor_.extract_into(extras, child, std::bind_front(&Matcher::place_for_receiver, this));
  }
  if (extras != kNoId) deliver(id, extras);
}

void Matcher::find_tensor_keys() {
  if (std::ranges::none_of(match_.results.nodes, is_keyed)) return;
  const auto by_place = parameters_by_place(parameters_, live_entries_);
  const auto find = [&](const Value::List& key) -> Value {
    for (size_t i = 0; i + 1 < key.size(); ++i) {
      const std::string name = saved_.renames().apply(key[i].as_string());
      if (const auto at = by_place.find(name); at != by_place.end()) return at->second->node;
      const EntryId id = find_live(name);
      if (id != kNoId &&
          (live_node(id).tensor != kNoId || live_node(id).kind == NodeKind::kComposite)) {
        return live_entries_[id].node;
      }
    }
    return {};
  };
  for (Node& node : match_.results.nodes) {
    if (is_keyed(node)) replace_tensor_keys(node, find);
  }
}

void Matcher::order_deliveries() {
  std::vector<size_t> order(match_.deliveries.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) {
    const EntryId id = delivered_entries_[i];
    return std::tuple(phase_of(live_node(id)), -nesting_[id], id);
  });
  std::vector<Delivery> ordered;
  ordered.reserve(order.size());
  for (const size_t i : order) ordered.push_back(std::move(match_.deliveries[i]));
  match_.deliveries = std::move(ordered);
}

}  // namespace torchcairn
