#pragma once

#include <set>
#include <unordered_map>

#include "graph/keys.h"

namespace torchcairn {

// A live graph as one restore sees it: by key, and with the part that is to be restored. It refers
// to the graph and the entries, which must outlive it.
class LiveView {
 public:
  // `selection` is of live keys. Only `within` and what is below that key count.
  LiveView(const Graph& graph, const std::vector<KeyEntry>& entries, Selection selection,
           std::string within)
      : graph_(graph),
        entries_(entries),
        selection_(std::move(selection)),
        within_(std::move(within)) {}

  const Graph& graph() const { return graph_; }
  const std::vector<KeyEntry>& entries() const { return entries_; }
  const KeyEntry& entry(EntryId id) const { return entries_[id]; }
  const std::string& key(EntryId id) const { return entries_[id].key; }
  const Vertex& vertex(EntryId id) const { return graph_.vertices[entries_[id].vertex]; }
  std::string describe(EntryId id) const { return graph_.describe(entries_[id].vertex); }
  // By the edge's own vertex, which for per-rank state is not the entry's.
  bool is_independent(EntryId id) const {
    return graph_.vertices[entries_[id].edge->child].traits.independent;
  }

  // Both give kNoId if there is none.
  EntryId find(std::string_view key) const;
  TensorId tensor_at(std::string_view key) const;

  Selected selected(std::string_view key) const;
  // Never partly for a leaf.
  Selected selected(EntryId id) const;
  // kNoId unless the selection leaves out something below the key.
  EntryId find_partly_selected(std::string_view key) const;

  // Nothing under the key is restored, or counts as missing or unused.
  void leave_alone(const std::string& key) { left_alone_.insert(key); }
  bool leaves_any_alone() const { return !left_alone_.empty(); }
  bool is_left_alone(std::string_view key) const;

 private:
  const Graph& graph_;
  const std::vector<KeyEntry>& entries_;
  Selection selection_;
  std::string within_;
  std::set<std::string, std::less<>> left_alone_;
  mutable std::unordered_map<std::string_view, EntryId> by_key_;  // Built on first use.
};

}  // namespace torchcairn
