// Slots follow their parameter and options their group, but other state may go by position.
#include <algorithm>

#include "graph/keyed.h"
#include "match/optimizer_matcher.h"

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

}  // namespace

EntryId OptimizerMatcher::find_positional(EntryId top,
                                          const std::function<bool(EntryId)>& is_positional) const {
  for (std::vector<EntryId> open = {top}; !open.empty();) {
    const EntryId id = open.back();
    open.pop_back();
    const Vertex& vertex = saved_.vertex(id);
    if (!is_selected(id) || is_keyed(vertex) || vertex.kind == VertexKind::kModule) continue;
    if (is_positional(id)) return id;
    const bool is_optimizer = id == saved_id_ || vertex.kind == VertexKind::kOptimizer;
    for (const EntryId child : saved_.entries()[id].children()) {
      const std::string& name = saved_.entries()[child].edge->name;
      if (!is_optimizer || (name != "state" && name != "param_groups")) open.push_back(child);
    }
  }
  return kNoId;
}

bool OptimizerMatcher::are_groups_moved() const {
  if (is_staged_) return group_partner_ != own_groups_;
  for (size_t group = 0; group < group_partner_.size(); ++group) {
    const size_t partner = group_partner_[group];
    if (partner != kUnpaired && partner != group) return true;
  }
  return false;
}

// A wrapper's state dict may have it beside the optimizer's own.
void OptimizerMatcher::check_own_positions() {
  bool has_moved = false;
  for (size_t i = 0; i < live_.size(); ++i)
    has_moved |= partner_[i] != kUnpaired && partner_[i] != i;
  const bool is_rearranged = live_.size() == parameters_.size() || are_groups_moved();
  if (!has_moved || !is_rearranged || falls_back_) return;

  std::map<size_t, size_t> group_sizes;
  for (const SavedParameter& parameter : parameters_) ++group_sizes[parameter.group];
  std::set<size_t> counts = {parameters_.size()};
  if (are_groups_moved()) counts.insert(saved_groups_.size());
  for (const auto& [group, size] : group_sizes) counts.insert(size);
  const auto is_positional = [&](EntryId id) {
    const Vertex& vertex = saved_.vertex(id);
    if (vertex.tensor != kNoId) return !saved_.graph().tensors[vertex.tensor].shape.empty();
    const std::optional<size_t> count = count_by_position(saved_.graph(), vertex, false);
    return count && (counts.contains(*count) || vertex.is_mapping());
  };
  EntryId owner = live_id_;
  for (EntryId at = live_id_; at != kNoId; at = matcher_.live_entries_[at].parent) {
    if (matcher_.live_vertex(at).has_role(Role::kLoader)) owner = at;
  }
  const std::string& key = matcher_.live_entries_[owner].key;
  const EntryId top = saved_.find(key);
  EntryId found = find_positional(top == kNoId ? saved_id_ : top, is_positional);
  for (const auto& [name, id] : unclaimed_slots_) {
    if (found == kNoId && !saved_.entries()[id].edge->is_integer &&
        parameters_.size() == live_.size())
      found = find_positional(id, is_positional);
  }
  for (const EntryId group : saved_groups_) {
    const auto is_bulk = [&](EntryId id) {
      return saved_.vertex(id).tensor != kNoId && is_positional(id);
    };
    if (found == kNoId && !are_groups_in_order()) found = find_positional(group, is_bulk);
  }
  if (found == kNoId) return;
  fail(key, formatted("it lists its parameters in another order than the saved one, and {} may go "
                      "by position. List them in their saved order",
                      quote(saved_.name(found))));
  matcher_.leave_alone(key);
}

// Whether each group lists its own parameters as they were saved.
bool OptimizerMatcher::are_groups_in_order() const {
  for (size_t i = 1; i < live_.size(); ++i) {
    if (live_[i].group == live_[i - 1].group && partner_[i] != partner_[i - 1] + 1) return false;
  }
  return true;
}

// Nothing says which objects are schedulers, so any that has an item for each group counts.
void OptimizerMatcher::check_positions_of_schedulers() {
  if (!are_groups_moved()) return;
  const bool counts_equals = is_staged_ || own_groups_.size() != group_partner_.size();
  const auto is_positional = [&](EntryId id) {
    return count_by_position(saved_.graph(), saved_.vertex(id), counts_equals) ==
           own_groups_.size();
  };
  for (const auto& [live, saved] : matcher_.whole_entries_) {
    const Vertex& vertex = matcher_.live_vertex(live);
    if (saved == kNoId || !vertex.has_role(Role::kLoader) || vertex.is_annex()) continue;
    const EntryId found = find_positional(saved, is_positional);
    if (found == kNoId) continue;
    const std::string& key = matcher_.live_entries_[live].key;
    matcher_.mismatch(key, formatted("{} goes by the position of each parameter group, but {} has "
                                     "its groups in another order than the saved one. Give it the "
                                     "groups as they were, or exclude this",
                                     quote(saved_.name(found)), key_text(key_)));
    matcher_.leave_alone(key);
  }
}

}  // namespace torchcairn
