#include "graph/keys.h"

#include <algorithm>
#include <unordered_map>

#include "base/limits.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// People write "module." for the prefix "module".
std::string without_final_dot(std::string prefix) {
  if (prefix.ends_with('.')) prefix.pop_back();
  return prefix;
}

std::vector<std::string> sorted_prefixes(std::vector<std::string> prefixes) {
  for (std::string& prefix : prefixes) prefix = without_final_dot(std::move(prefix));
  std::ranges::sort(prefixes);
  return prefixes;
}

// How much of `key` is under the sorted `prefixes`.
Selected share_under(const std::vector<std::string>& prefixes, std::string_view key) {
  for (std::string_view above = key;; above = parent_key(above)) {
    if (std::ranges::binary_search(prefixes, above)) return Selected::kWholly;
    if (above.empty()) break;
  }
  const auto below = std::ranges::lower_bound(prefixes, key.empty() ? "" : formatted("{}.", key));
  return below != prefixes.end() && is_under(*below, key) ? Selected::kPartly : Selected::kNo;
}

class Walk {
 public:
  Walk(const Graph& graph, const WalkOptions& options)
      : graph_(graph), options_(options), first_expansion_(graph.vertices.size(), kNoId) {
    size_t edges = 0;
    for (const Vertex& vertex : graph.vertices) edges += vertex.children.size();
    repeats_left_ = 250'000 + std::min<size_t>(4 * edges, 1'000'000);
    entries_.reserve(edges + 1);
  }

  std::vector<KeyEntry> run() && {
    add({.key = "", .vertex = kRoot});
    size_t depth = 0;
    for (EntryId id = 0, end_of_level = 1; id < entries_.size(); ++id) {
      if (id == end_of_level) {
        end_of_level = static_cast<EntryId>(entries_.size());
        if (++depth > kMaxGraphDepth) fail_too_deep(entries_[id].key);
      }
      expand(id);
    }
    return std::move(entries_);
  }

 private:
  [[noreturn]] static void fail_too_deep(const std::string& key) {
    throw UnsupportedError(formatted("the state nests more than {} levels deep at {}. Flatten it",
                                     kMaxGraphDepth, quote(key.substr(0, 100))));
  }

  void add(KeyEntry entry) {
    for (size_t depth = 0; graph_.vertices[entry.vertex].kind == VertexKind::kPerRank; ++depth) {
      entry.per_rank |= is_tagged_per_rank(graph_.vertices[entry.vertex]);
      if (!options_.choose_rank) break;
      if (depth > kMaxGraphDepth) fail_too_deep(entry.key);
      const VertexId chosen = options_.choose_rank(entry.key, graph_.vertices[entry.vertex]);
      if (chosen == kNoId) emptied_.insert(static_cast<EntryId>(entries_.size()));
      if (chosen == kNoId || chosen == kEveryRank) break;
      entry.vertex = chosen;
    }
    key_bytes_ += entry.key.size();
    if (key_bytes_ > kMaxKeyBytes) {
      throw UnsupportedError(
          formatted("the state's keys take more than {}", size_text(kMaxKeyBytes)));
    }
    entries_.push_back(std::move(entry));
  }

  bool is_own_ancestor(EntryId id) const {
    for (EntryId at = entries_[id].parent; at != kNoId; at = entries_[at].parent) {
      if (entries_[at].vertex == entries_[id].vertex) return true;
    }
    return false;
  }

  void expand(EntryId id) {
    const Vertex& vertex = graph_.vertices[entries_[id].vertex];
    EntryId& first = first_expansion_[entries_[id].vertex];
    if (first == kNoId) {
      first = id;
    } else if (vertex.children.size() > repeats_left_ || key_bytes_ > kMaxKeyBytes / 2 ||
               is_own_ancestor(id)) {
      entries_[id].expansion = first;
      return;
    } else {
      repeats_left_ -= vertex.children.size();
    }
    entries_[id].expansion = id;
    if (options_.enters && !options_.enters(vertex)) return;
    if (vertex.kind == VertexKind::kPerRank && emptied_.contains(id)) return;

    const std::string prefix = id == 0 ? "" : entries_[id].key + ".";
    entries_[id].first_child = static_cast<EntryId>(entries_.size());
    for (const Edge& edge : vertex.children) {
      add({.key = prefix + edge.name,
           .vertex = edge.child,
           .parent = id,
           .edge = &edge,
           .per_rank = entries_[id].per_rank,
           .is_part = entries_[id].is_part || vertex.kind == VertexKind::kComposite,
           .is_optional = entries_[id].is_optional || vertex.is_optional_annex()});
    }
    entries_[id].end_child = static_cast<EntryId>(entries_.size());
  }

  const Graph& graph_;
  const WalkOptions& options_;
  std::vector<KeyEntry> entries_;
  std::vector<EntryId> first_expansion_;
  std::set<EntryId> emptied_;
  size_t repeats_left_ = 0;
  size_t key_bytes_ = 0;
};

}  // namespace

bool is_under(std::string_view key, std::string_view prefix) {
  return prefix.empty() ||
         (key.starts_with(prefix) && (key.size() == prefix.size() || key[prefix.size()] == '.'));
}

std::string_view relative_key(std::string_view key, std::string_view prefix) {
  return prefix.empty() ? key : key.substr(std::min(key.size(), prefix.size() + 1));
}

std::string join_keys(std::string_view prefix, std::string_view rest) {
  std::string key(prefix);
  if (!prefix.empty() && !rest.empty()) key += '.';
  return std::move(key += rest);
}

std::string_view parent_key(std::string_view key) {
  const size_t dot = key.rfind('.');
  return key.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string_view last_segment(std::string_view key) { return relative_key(key, parent_key(key)); }

std::string key_text(std::string_view key) { return key.empty() ? "the state" : quote(key); }

VertexId own_rank(const std::string& /*key*/, const Vertex& vertex) {
  if (!vertex.value.is_none()) return kEveryRank;
  return vertex.children.empty() ? kNoId : vertex.children[0].child;
}

bool is_tagged_per_rank(const Vertex& vertex) {
  return vertex.type_name.empty() || vertex.type_name == kShardsType ||
         vertex.type_name == kGeneratorsType;
}

std::vector<KeyEntry> walk_keys(const Graph& graph, const WalkOptions& options) {
  return Walk(graph, options).run();
}

bool same_leaf(const Graph& graph, VertexId a, VertexId b) {
  const Vertex& first = graph.vertices[a];
  const Vertex& second = graph.vertices[b];
  return first.kind == second.kind && first.tensor == second.tensor && first.value == second.value;
}

void check_keys_differ(const Graph& graph, const std::vector<KeyEntry>& entries) {
  std::unordered_map<std::string_view, VertexId> leaves(entries.size());
  for (const KeyEntry& entry : entries) {
    if (!graph.vertices[entry.vertex].is_leaf()) continue;
    const auto [known, is_new] = leaves.emplace(entry.key, entry.vertex);
    if (!is_new && !same_leaf(graph, known->second, entry.vertex)) {
      throw InvalidArgumentError(
          formatted("two different things have the key {}: {} and {}. Rename one of them",
                    quote(entry.key), graph.describe(known->second), graph.describe(entry.vertex)));
    }
  }
}

KeyIndex::KeyIndex(const Graph& graph, const WalkOptions& options) {
  const auto walk = std::make_shared<Walk>();
  walk->entries = walk_keys(graph, options);
  walk->first_keys.resize(graph.tensors.size());
  std::vector<bool> is_reached(graph.tensors.size());
  for (const KeyEntry& entry : walk->entries) {
    const TensorId tensor = graph.vertices[entry.vertex].tensor;
    if (tensor == kNoId || is_reached[tensor]) continue;
    is_reached[tensor] = true;
    walk->first_keys[tensor] = entry.key;
  }
  for (TensorId tensor = 0; tensor < is_reached.size(); ++tensor) {
    if (is_reached[tensor]) walk->tensors.push_back(tensor);
  }
  walk_ = walk;
}

void erase_met_prefixes(std::set<std::string_view>& prefixes,
                        const std::vector<KeyEntry>& entries) {
  prefixes.erase("");
  for (const KeyEntry& entry : entries) {
    for (std::string_view key = entry.key; !prefixes.empty() && !key.empty(); key = parent_key(key))
      prefixes.erase(key);
  }
}

Selection::Selection(std::vector<std::string> prefixes, std::vector<std::string> exclusions)
    : prefixes_(sorted_prefixes(std::move(prefixes))),
      exclusions_(sorted_prefixes(std::move(exclusions))) {}

Selected Selection::of(std::string_view key) const {
  const Selected included = prefixes_.empty() ? Selected::kWholly : share_under(prefixes_, key);
  if (exclusions_.empty() || included == Selected::kNo) return included;
  const Selected excluded = share_under(exclusions_, key);
  if (excluded == Selected::kNo) return included;
  return excluded == Selected::kWholly ? Selected::kNo : Selected::kPartly;
}

bool Selection::takes_leaf(std::string_view key) const {
  return (prefixes_.empty() || share_under(prefixes_, key) == Selected::kWholly) &&
         (exclusions_.empty() || share_under(exclusions_, key) != Selected::kWholly);
}

Renames::Renames(const std::map<std::string, std::string>& rules) {
  for (const auto& [from, to] : rules) rules_[without_final_dot(from)] = without_final_dot(to);
}

std::string Renames::apply(std::string_view key) const {
  for (std::string_view prefix = key;; prefix = parent_key(prefix)) {
    if (const auto rule = rules_.find(prefix); rule != rules_.end()) {
      return join_keys(rule->second, relative_key(key, prefix));
    }
    if (prefix.empty()) return std::string(key);
  }
}

Selection Renames::apply(const Selection& selection) const {
  std::vector<std::string> prefixes;
  std::vector<std::string> exclusions;
  for (const std::string& prefix : selection.prefixes()) prefixes.push_back(apply(prefix));
  for (const std::string& prefix : selection.exclusions()) exclusions.push_back(apply(prefix));
  for (const auto& [from, to] : rules_) {
    if (selection.of(from) == Selected::kNo) continue;
    if (!prefixes.empty() && share_under(selection.prefixes(), from) == Selected::kWholly)
      prefixes.push_back(to);
    // A saved key may be excluded to make way for another.
    if (selection.of(to) == Selected::kNo) std::erase(exclusions, to);
  }
  return Selection(std::move(prefixes), std::move(exclusions));
}

bool Renames::reaches_into(std::string_view key) const {
  const auto next = rules_.upper_bound(key.empty() ? "" : formatted("{}.", key));
  return next != rules_.end() && is_under(next->first, key);
}

bool Renames::reshapes(std::string_view from, std::string_view to) const {
  return std::ranges::any_of(rules_, [&](const auto& rule) {
    return (rule.first != from && is_under(rule.first, from)) ||
           (rule.second != to && is_under(rule.second, to));
  });
}

}  // namespace torchcairn
