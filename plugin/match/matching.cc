#include "match/matching.h"

namespace torchcairn {
namespace {

Renames renames_for(const Graph& saved, const Graph& live,
                    const std::vector<KeyEntry>& live_entries, const MatchOptions& options) {
  const Vertex& root = saved.vertices[kRoot];
  if (!options.by_name || root.type_name != kFlatType || !options.renames.empty()) {
    return options.renames;
  }
  std::set<std::string_view> live_keys;
  std::multimap<std::string_view, std::string_view> keys_by_name;
  for (const KeyEntry& entry : live_entries) {
    live_keys.insert(entry.key);
    if (entry.edge == nullptr || live.vertices[entry.vertex].kind != VertexKind::kTensor) continue;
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

}  // namespace

Matching::Matching(const Graph& saved_graph, const Graph& live_graph, const MatchOptions& options)
    : options(options),
      ranks(saved_graph, live_graph, options),
      live_entries(walk_keys(live_graph,
                             {.choose_rank = std::bind_front(&RankChoice::choose_live, &ranks)})),
      saved(saved_graph, options.selection,
            renames_for(saved_graph, live_graph, live_entries, options),
            {.choose_rank =
                 std::bind_front(&RankChoice::choose_saved, &ranks, std::cref(live_entries))}),
      live(live_graph, live_entries, saved.renames().apply(options.selection), options.within),
      ledger(live, saved, options, match.status),
      reads(live, saved, options, ledger, match),
      results(live, saved, ledger, reads, match) {}

}  // namespace torchcairn
