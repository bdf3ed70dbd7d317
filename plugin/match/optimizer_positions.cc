#include "match/optimizer_positions.h"

#include <algorithm>

#include "base/text.h"
#include "graph/keyed.h"

namespace torchcairn {
namespace {

// How many items it has by position. Without `counts_equals`, nothing if all are one plain value.
std::optional<size_t> count_by_position(const Graph& graph, const Vertex& vertex,
                                        bool counts_equals) {
  if (vertex.kind == VertexKind::kValue) {
    if (vertex.value.kind() != Value::Kind::kList || vertex.type_name == kParameterListType ||
        !(vertex.value.type().empty() || vertex.value.type() == "tuple")) {
      return std::nullopt;
    }
    const Value::List& items = vertex.value.as_list();
    const bool differ = std::ranges::adjacent_find(items, std::not_equal_to()) != items.end();
    return differ || counts_equals ? std::optional(items.size()) : std::nullopt;
  }
  if (vertex.children.empty() || !std::ranges::all_of(vertex.children, &Edge::is_integer))
    return std::nullopt;
  const auto is_like_first = [&](const Edge& edge) {
    return graph.vertices[edge.child].kind == VertexKind::kValue &&
           same_leaf(graph, edge.child, vertex.children[0].child);
  };
  if (!counts_equals && std::ranges::all_of(vertex.children, is_like_first)) return std::nullopt;
  return vertex.children.size();
}

// The first saved entry from `top` down that `is_positional`, apart from slots and options.
EntryId find_positional(const OptimizerPairs& pairs, EntryId top,
                        const std::function<bool(EntryId)>& is_positional) {
  const SavedView& view = pairs.matching.saved;
  for (std::vector<EntryId> open = {top}; !open.empty();) {
    const EntryId id = open.back();
    open.pop_back();
    const Vertex& vertex = view.vertex(id);
    if (!view.is_selected(id) || is_keyed(vertex) || vertex.kind == VertexKind::kModule) continue;
    if (is_positional(id)) return id;
    const bool is_optimizer = id == pairs.saved_id || vertex.kind == VertexKind::kOptimizer;
    for (const EntryId child : view.entries()[id].children()) {
      const std::string& name = view.entries()[child].edge->name;
      if (!is_optimizer || (name != "state" && name != "param_groups")) open.push_back(child);
    }
  }
  return kNoId;
}

bool are_groups_moved(const OptimizerPairs& pairs) {
  if (pairs.is_staged) return pairs.group_partner != pairs.own_groups;
  for (size_t group = 0; group < pairs.group_partner.size(); ++group) {
    const size_t partner = pairs.group_partner[group];
    if (partner != kUnpaired && partner != group) return true;
  }
  return false;
}

// Whether each group lists its own parameters as they were saved.
bool are_groups_in_order(const OptimizerPairs& pairs) {
  for (size_t i = 1; i < pairs.live.size(); ++i) {
    if (pairs.live[i].group == pairs.live[i - 1].group &&
        pairs.partner[i] != pairs.partner[i - 1] + 1)
      return false;
  }
  return true;
}

bool has_flat_history(const OptimizerPairs& pairs) {
  const SavedView& view = pairs.matching.saved;
  return std::ranges::any_of(pairs.saved, [&](const SavedParameter& it) {
    return it.is_paired && it.slots != kNoId && view.is_selected(it.slots) &&
           view.child(it.slots, "old_dirs") != kNoId;
  });
}

}  // namespace

// A wrapper's state dict may have such state beside the optimizer's own.
bool check_own_positions(const OptimizerPairs& pairs, Matching& matching) {
  const SavedView& view = pairs.matching.saved;
  if (has_flat_history(pairs) &&
      !std::ranges::equal(pairs.partner, std::views::iota(size_t{0}, pairs.saved.size()))) {
    matching.ledger.mismatch(
        pairs.key(), "L-BFGS keeps one flat history. List the parameters in their saved order");
    return false;
  }
  bool has_moved = false;
  for (size_t i = 0; i < pairs.live.size(); ++i)
    has_moved |= pairs.partner[i] != kUnpaired && pairs.partner[i] != i;
  const bool is_rearranged = pairs.live.size() == pairs.saved.size() || are_groups_moved(pairs);
  if (!has_moved || !is_rearranged || pairs.falls_back) return true;

  std::map<size_t, size_t> group_sizes;
  for (const SavedParameter& parameter : pairs.saved) ++group_sizes[parameter.group];
  std::set<size_t> counts = {pairs.saved.size()};
  if (are_groups_moved(pairs)) counts.insert(pairs.saved_groups.size());
  for (const auto& [group, size] : group_sizes) counts.insert(size);
  const auto is_positional = [&](EntryId id) {
    const Vertex& vertex = view.vertex(id);
    if (vertex.tensor != kNoId) return !view.graph().tensors[vertex.tensor].shape.empty();
    const std::optional<size_t> count = count_by_position(view.graph(), vertex, false);
    return count && (counts.contains(*count) || vertex.is_mapping());
  };
  EntryId owner = pairs.live_id;
  for (EntryId at = pairs.live_id; at != kNoId; at = matching.live.entry(at).parent) {
    if (matching.live.vertex(at).has_role(Role::kLoader)) owner = at;
  }
  const std::string& key = matching.live.key(owner);
  const EntryId top = view.find(key);
  EntryId found = find_positional(pairs, top == kNoId ? pairs.saved_id : top, is_positional);
  for (const auto& [name, id] : pairs.unclaimed_slots) {
    if (found == kNoId && !view.entries()[id].edge->is_integer &&
        pairs.saved.size() == pairs.live.size())
      found = find_positional(pairs, id, is_positional);
  }
  for (const EntryId group : pairs.saved_groups) {
    const auto is_bulk = [&](EntryId id) {
      return view.vertex(id).tensor != kNoId && is_positional(id);
    };
    if (found == kNoId && !are_groups_in_order(pairs))
      found = find_positional(pairs, group, is_bulk);
  }
  if (found == kNoId) return true;
  matching.ledger.mismatch(
      key, formatted("it lists its parameters in another order than the saved one, and {} may go "
                     "by position. List them in their saved order",
                     quote(view.name(found))));
  matching.live.leave_alone(key);
  return false;
}

void check_positions_of_schedulers(const OptimizerPairs& pairs, EntryPairs objects,
                                   Matching& matching) {
  const SavedView& view = pairs.matching.saved;
  if (!are_groups_moved(pairs)) return;
  const bool counts_equals =
      pairs.is_staged || pairs.own_groups.size() != pairs.group_partner.size();
  const auto is_positional = [&](EntryId id) {
    return count_by_position(view.graph(), view.vertex(id), counts_equals) ==
           pairs.own_groups.size();
  };
  for (const auto& [live, saved] : objects) {
    const Vertex& vertex = matching.live.vertex(live);
    if (saved == kNoId || !vertex.has_role(Role::kLoader) || vertex.is_annex()) continue;
    const EntryId found = find_positional(pairs, saved, is_positional);
    if (found == kNoId) continue;
    const std::string& key = matching.live.key(live);
    matching.ledger.mismatch(
        key, formatted("{} goes by the position of each parameter group, but {} has "
                       "its groups in another order than the saved one. Give it the "
                       "groups as they were, or exclude this",
                       quote(view.name(found)), key_text(pairs.key())));
    matching.live.leave_alone(key);
  }
}

}  // namespace torchcairn
