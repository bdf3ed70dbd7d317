#include "graph/saved_view.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A module has a version for each submodule, which for a small part of it can outweigh the rest.
void drop_unselected_versions(Graph& part, const SavedView& view, const Selection& selection) {
  std::map<VertexId, std::vector<std::string_view>> keys_of_modules;
  for (const KeyEntry& entry : view.entries()) {
    if (view.graph().vertices[entry.vertex].kind == VertexKind::kModule)
      keys_of_modules[entry.vertex].push_back(entry.key);
  }
  for (Vertex& vertex : part.vertices) {
    if (vertex.kind != VertexKind::kModule || !vertex.value.is_dict()) continue;
    const std::vector<std::string_view>& keys = keys_of_modules[vertex.origin];
    Value::Items versions = vertex.value.items();
    std::erase_if(versions, [&](const auto& item) {
      return item.second.kind() == Value::Kind::kInt &&
             std::ranges::all_of(keys, [&](std::string_view key) {
               return selection.of(join_keys(key, item.first)) == Selected::kNo;
             });
    });
    vertex.value = Value::dict(std::move(versions));
  }
}

}  // namespace

SavedView::SavedView(const Graph& graph, const Selection& selection, Renames renames,
                     const WalkOptions& walk)
    : graph_(graph), renames_(std::move(renames)), entries_(walk_keys(graph, walk)) {
  check_selection(selection);
  for (const KeyEntry& entry : entries_) {
    const Vertex& vertex = graph.vertices[entry.vertex];
    if (vertex.is_leaf()) {
      selected_.push_back(selection.takes_leaf(entry.key) ? Selected::kWholly : Selected::kNo);
    } else {
      const bool lacks_rank = walk.choose_rank && vertex.kind == VertexKind::kPerRank &&
                              entries_[entry.expansion].children().empty();
      selected_.push_back(lacks_rank ? Selected::kNo : selection.of(entry.key));
    }
    if (!renames_.empty()) names_.push_back(renames_.apply(entry.key));
  }
  by_name_.reserve(entries_.size());
  for (EntryId id = 0; id < entries_.size(); ++id) {
    if (selected_[id] != Selected::kNo) index(id);
  }
}

void SavedView::check_selection(const Selection& selection) const {
  if (selection.prefixes().empty()) return;
  std::set<std::string_view> unmet(selection.prefixes().begin(), selection.prefixes().end());
  erase_met_prefixes(unmet, entries_);
  if (unmet.empty()) return;
  std::vector<std::string> top;
  for (const Edge& edge : graph_.vertices[kRoot].children) top.push_back(quote(edge.name));
  throw NotFoundError(
      formatted("the checkpoint has nothing under {}. Saved keys are selected by whole segments, "
                "and start with {}",
                quote(*unmet.begin()), join_first(top, 10)));
}

// A leaf wins over a container of the same name, and a renamed container over another.
void SavedView::index(EntryId id) {
  const auto [known, is_new] = by_name_.emplace(name(id), id);
  if (is_new) return;
  const EntryId other = known->second;
  const auto is_whole = [&](EntryId it) {
    return vertex(it).is_leaf() ||
           (vertex(it).kind == VertexKind::kComposite && entries_[id].key != entries_[other].key);
  };
  if (!is_whole(other)) {
    if (vertex(id).is_leaf() || name(id) != entries_[id].key) known->second = id;
  } else if (is_whole(id) && !same_leaf(graph_, entries_[id].vertex, entries_[other].vertex)) {
    throw InvalidArgumentError(
        formatted("the saved keys {} and {} would both restore {}. Use select to choose one",
                  quote(entries_[other].key), quote(entries_[id].key), quote(name(id))));
  }
}

EntryId SavedView::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? kNoId : found->second;
}

EntryId SavedView::child(EntryId parent, std::string_view edge_name) const {
  for (const EntryId id : children(parent)) {
    if (entries_[id].edge->name == edge_name) return id;
  }
  return kNoId;
}

bool SavedView::is_flat_unit(EntryId id) const {
  const bool is_entry_of_module = id != 0 &&
                                  vertex(entries_[id].parent).kind == VertexKind::kModule &&
                                  vertex(id).kind != VertexKind::kModule;
  return !vertex(id).is_mapping() || vertex(id).kind == VertexKind::kComposite ||
         is_entry_of_module || vertex(id).is_annex() || entries_[id].key.ends_with("_extra_state");
}

std::vector<EntryId> SavedView::flat_entries(std::string_view name) {
  const auto name_of = [&](EntryId id) -> const std::string& { return this->name(id); };
  if (sorted_.empty()) {
    for (EntryId id = 0; id < entries_.size(); ++id) {
      if (selected_[id] != Selected::kNo) sorted_.push_back(id);
    }
    std::ranges::sort(sorted_, {}, name_of);
  }
  const std::string prefix = name.empty() ? "" : formatted("{}.", name);
  const auto is_below = [&](EntryId id) { return id != 0 && name_of(id).starts_with(prefix); };
  std::vector<EntryId> units;
  for (auto at = std::ranges::lower_bound(sorted_, prefix, {}, name_of);
       at != sorted_.end() && name_of(*at).starts_with(prefix); ++at) {
    EntryId above = entries_[*at].parent;
    while (above != kNoId && !(is_below(above) && is_flat_unit(above)))
      above = entries_[above].parent;
    if (above == kNoId && is_below(*at) && is_flat_unit(*at) && !vertex(*at).is_annex())
      units.push_back(*at);
  }
  std::ranges::sort(units);
  return units;
}

Value SavedView::module_versions(std::string_view name) {
  if (!versions_) {
    versions_.emplace();
    for (EntryId id = 0; id < entries_.size(); ++id) {
      if (vertex(id).kind != VertexKind::kModule || selected_[id] == Selected::kNo) continue;
      for (auto& [path, version] : vertex(id).value.items()) {
        (*versions_)[renames_.apply(join_keys(entries_[id].key, path))] = std::move(version);
      }
    }
  }
  Value::Items found;
  for (auto at = versions_->lower_bound(std::string(name));
       at != versions_->end() && at->first.starts_with(name); ++at) {
    if (is_under(at->first, name)) found.emplace_back(relative_key(at->first, name), at->second);
  }
  return Value::dict(std::move(found));
}

VertexId Extractor::extract(EntryId top, const PlaceTensor& place) {
  std::vector<std::pair<EntryId, VertexId>> unfilled;
  const auto copy = [&](EntryId id) {
    const Vertex& vertex = saved_.vertex(id);
    const VertexId saved_id = saved_.entries()[id].vertex;
    // A container that is cut by the selection differs from path to path, unless it is a repeat
    // whose paths were not listed.
    const bool shareable = !vertex.is_leaf() && (saved_.selected(id) == Selected::kWholly ||
                                                 saved_.entries()[id].expansion != id);
    if (shareable && containers_.contains(saved_id)) return containers_[saved_id];
    const TensorId tensor = vertex.kind == VertexKind::kTensor ? place(id) : kNoId;
    const VertexId result = results_.add({.kind = vertex.kind,
                                          .value = vertex.value,
                                          .tensor = tensor,
                                          .origin = saved_id,
                                          .type_name = vertex.type_name});
    if (shareable) containers_[saved_id] = result;
    if (vertex.is_leaf()) {
      on_leaf_(id);
    } else {
      unfilled.emplace_back(id, result);
    }
    return result;
  };

  const VertexId result = copy(top);
  for (size_t next = 0; next < unfilled.size(); ++next) {
    const auto [id, parent] = unfilled[next];
    for (const EntryId child : saved_.children(id)) {
      if (saved_.selected(child) == Selected::kNo && saved_.selected(id) != Selected::kWholly)
        continue;
      add_treated(parent, child, std::cref(copy));
    }
  }
  return result;
}

void Extractor::extract_into(VertexId parent, EntryId id, const PlaceTensor& place) {
  add_treated(parent, id, [&](EntryId top) { return extract(top, place); });
}

void Extractor::add_treated(VertexId parent, EntryId id,
                            const std::function<VertexId(EntryId)>& copy) {
  const Treatment treatment = treat_ ? treat_(id) : Treatment();
  if (!treatment.is_copied && treatment.kept == kNoId) return;
  Edge edge = *saved_.entries()[id].edge;
  edge.child = treatment.is_copied
                   ? copy(id)
                   : results_.add({.value = treatment.kept, .type_name = std::string(kKeptType)});
  results_.vertices[parent].children.push_back(std::move(edge));
}

Graph select_part(const Graph& graph, const Selection& selection) {
  if (selection.prefixes().empty() && selection.exclusions().empty()) return graph;
  const SavedView view(graph, selection, {});
  Graph part{{}, graph.tensors};
  Extractor(view, part, [](EntryId) {}).extract(0, [&](EntryId id) {
    return view.vertex(id).tensor;
  });
  if (!selection.prefixes().empty())
    drop_unselected_versions(part, view, Selection(selection.prefixes()));
  return part;
}

}  // namespace torchcairn
