// A key is a path from the root, its edge names joined by dots. Its segments are what lies between
// dots, so the edge "a.b" and the edges "a" then "b" give the same key.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <set>

#include "graph/graph.h"

namespace torchcairn {

// Whether `key` is `prefix` or lies below it. Everything is under "".
bool is_under(std::string_view key, std::string_view prefix);
// What follows `prefix` in a key that is under it.
std::string_view relative_key(std::string_view key, std::string_view prefix);
std::string join_keys(std::string_view prefix, std::string_view rest);
// "a.b" for "a.b.c", and "" for "a".
std::string_view parent_key(std::string_view key);
// "c" for "a.b.c".
std::string_view last_segment(std::string_view key);
// For messages: 'a.b', or "the state" for the root.
std::string key_text(std::string_view key);

using EntryId = uint32_t;

// One path to a vertex.
struct KeyEntry {
  std::string key;
  VertexId vertex = kNoId;
  EntryId parent = kNoId;
  const Edge* edge = nullptr;  // From the parent.
  EntryId first_child = 0;
  EntryId end_child = 0;
  EntryId expansion = kNoId;  // The entry that lists this vertex's children, usually this one.
  bool per_rank = false;      // Inside what is_tagged_per_rank().
  bool is_part = false;       // Inside a composite tensor.
  bool is_optional = false;   // In an annex that readers may do without.

  auto children() const { return std::views::iota(first_child, end_child); }
};

constexpr VertexId kEveryRank = kNoId - 1;

struct WalkOptions {
  // Whether to list the children of a vertex. Without this, all are listed.
  std::function<bool(const Vertex&)> enters{};
  // Replaces a per-rank vertex, given its key, by one of its children, or empties it for kNoId.
  // Without this, and for kEveryRank, ranks are segments of keys.
  std::function<VertexId(const std::string& key, const Vertex&)> choose_rank{};
};

// The only child of a live per-rank vertex, and every one of a vertex that comes from a checkpoint.
VertexId own_rank(const std::string& key, const Vertex& vertex);

// Whether a kPerRank vertex has been so in every release. See graph/ranks.h for the others.
bool is_tagged_per_rank(const Vertex& vertex);

// Lists paths breadth-first: one to every vertex, and all others that have no cycle until sharing
// has multiplied them several times over. Entries point into `graph`. Throws UnsupportedError past
// the limits on depth and on key bytes.
std::vector<KeyEntry> walk_keys(const Graph& graph, const WalkOptions& options = {});

// Whether no option changes this tensor's dtype. The parts of a composite tensor have to agree with
// each other, and a list of numbers is a plain value that is only stored as a tensor.
inline bool keeps_its_dtype(const Graph& graph, const KeyEntry& entry) {
  return entry.is_part || graph.vertices[entry.vertex].type_name == kNumbersType;
}

// Whether two leaves are one saved thing.
bool same_leaf(const Graph& graph, VertexId a, VertexId b);

// Throws InvalidArgumentError if two different leaves have one key.
void check_keys_differ(const Graph& graph, const std::vector<KeyEntry>& entries);

// The result of one walk. It never changes, and copies share it, so a view of a key stays valid for
// as long as any copy lives.
class KeyIndex {
 public:
  explicit KeyIndex(const Graph& graph, const WalkOptions& options = {});

  const std::vector<KeyEntry>& entries() const { return walk_->entries; }
  // The tensors that some key reaches, in order.
  const std::vector<TensorId>& tensors() const { return walk_->tensors; }
  // The tensor's first key. Empty if none reaches it.
  std::string_view key_of(TensorId tensor) const { return walk_->first_keys.at(tensor); }

 private:
  struct Walk {
    std::vector<KeyEntry> entries;
    std::vector<TensorId> tensors;
    std::vector<std::string_view> first_keys;
  };
  std::shared_ptr<const Walk> walk_;
};

// Takes the prefixes that have an entry under them out of `prefixes`.
void erase_met_prefixes(std::set<std::string_view>& prefixes, const std::vector<KeyEntry>& entries);

enum class Selected : uint8_t { kNo, kPartly, kWholly };

// The keys under some prefixes, but for those under others. No prefixes at all select everything.
class Selection {
 public:
  Selection() = default;
  explicit Selection(std::vector<std::string> prefixes, std::vector<std::string> exclusions = {});

  Selected of(std::string_view key) const;
  // A key below a leaf's, as "w.scale" is below "w", is a neighbour and no part of it.
  bool takes_leaf(std::string_view key) const;
  const std::vector<std::string>& prefixes() const { return prefixes_; }
  const std::vector<std::string>& exclusions() const { return exclusions_; }

 private:
  std::vector<std::string> prefixes_;  // Sorted, like the next.
  std::vector<std::string> exclusions_;
};

// Replaces key prefixes. The longest that fits applies, once.
class Renames {
 public:
  Renames() = default;
  explicit Renames(const std::map<std::string, std::string>& rules);

  bool empty() const { return rules_.empty(); }
  auto prefixes() const { return std::views::keys(rules_); }
  std::string apply(std::string_view key) const;
  // What `selection` covers after renaming.
  Selection apply(const Selection& selection) const;
  // Whether a rule is about keys below `key`.
  bool reaches_into(std::string_view key) const;
  // Whether a rule takes keys out from below `from`, or brings keys in below `to`.
  bool reshapes(std::string_view from, std::string_view to) const;

 private:
  std::map<std::string, std::string, std::less<>> rules_;
};

}  // namespace torchcairn
