#pragma once

#include <unordered_map>

#include "graph/keys.h"

namespace torchcairn {

// A saved graph as one restore or load sees it: selected, and with its keys renamed to names.
// It refers to the graph, which must outlive it.
class SavedView {
 public:
  // Throws NotFoundError for a prefix that selects nothing, and InvalidArgumentError if renaming
  // gives two saved things one name.
  SavedView(const Graph& graph, const Selection& selection, Renames renames,
            const WalkOptions& walk = {});
  SavedView(const SavedView&) = delete;
  SavedView& operator=(const SavedView&) = delete;

  const Graph& graph() const { return graph_; }
  const std::vector<KeyEntry>& entries() const { return entries_; }
  const Renames& renames() const { return renames_; }

  const Vertex& vertex(EntryId id) const { return graph_.vertices[entries_[id].vertex]; }
  const std::string& name(EntryId id) const {
    return names_.empty() ? entries_[id].key : names_[id];
  }
  std::string describe(EntryId id) const { return graph_.describe(entries_[id].vertex); }
  Selected selected(EntryId id) const { return selected_[id]; }
  bool is_selected(EntryId id) const { return selected_[id] != Selected::kNo; }
  auto children(EntryId id) const { return entries_[entries_[id].expansion].children(); }

  // Both give kNoId if there is none. find() sees only what is selected.
  EntryId find(std::string_view name) const;
  EntryId child(EntryId parent, std::string_view edge_name) const;

  // What a flat state dict for `name` would hold: the topmost entries below it that are not
  // mappings, and extra state and composite tensors whole. No annex is among them.
  std::vector<EntryId> flat_entries(std::string_view name);
  // The versions of the saved modules at and below `name`, by path from there.
  Value module_versions(std::string_view name);

 private:
  void check_selection(const Selection& selection) const;
  void index(EntryId id);
  bool is_flat_unit(EntryId id) const;

  const Graph& graph_;
  Renames renames_;
  std::vector<KeyEntry> entries_;
  std::vector<std::string> names_;
  std::vector<Selected> selected_;
  std::unordered_map<std::string_view, EntryId> by_name_;
  // Built on first use.
  std::vector<EntryId> sorted_;
  std::optional<std::map<std::string, Value>> versions_;
};

// Copies parts of a saved graph into a graph of results, keeping what they share.
class Extractor {
 public:
  // Gives the result's id for the saved tensor at an entry.
  using PlaceTensor = std::function<TensorId(EntryId)>;

  struct Treatment {
    bool is_copied = true;
    VertexId kept = kNoId;  // Otherwise the live vertex that takes its place, if any does.
  };

  // `on_leaf` hears of each leaf that is copied. Without `treat`, all that is selected is copied.
  Extractor(const SavedView& saved, Graph& results, std::function<void(EntryId)> on_leaf,
            std::function<Treatment(EntryId)> treat = {})
      : saved_(saved), results_(results), on_leaf_(std::move(on_leaf)), treat_(std::move(treat)) {}

  // Copies `top`, and treats what is below it.
  VertexId extract(EntryId top, const PlaceTensor& place);
  // Treats `id` too, and gives the result to `parent` under the saved name.
  void extract_into(VertexId parent, EntryId id, const PlaceTensor& place);

 private:
  // Links `copy(id)` to `parent`, unless `id` is treated otherwise.
  void add_treated(VertexId parent, EntryId id, const std::function<VertexId(EntryId)>& copy);

  const SavedView& saved_;
  Graph& results_;
  std::function<void(EntryId)> on_leaf_;
  std::function<Treatment(EntryId)> treat_;
  std::unordered_map<VertexId, VertexId> containers_;
};

// The part of `graph` that `selection` names, with the same tensor ids.
Graph select_part(const Graph& graph, const Selection& selection);

}  // namespace torchcairn
