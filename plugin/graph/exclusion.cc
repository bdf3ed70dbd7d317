#include "graph/exclusion.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "base/log.h"
#include "base/process_local.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A copy of the node without what is excluded, since other keys may lead to the node itself.
Node without_excluded(Graph& graph, NodeId id, const std::string& key, const Selection& selection) {
  Node copy = graph.nodes[id];
  std::vector<Edge> kept;
  for (Edge& edge : copy.children) {
    const std::string below = copy.kind == NodeKind::kPerRank ? key : join_keys(key, edge.name);
    const Selected selected = selection.of(below);
    if (selected == Selected::kNo) continue;
    if (selected == Selected::kPartly && !edge.name.empty())
      edge.child = graph.add(without_excluded(graph, edge.child, below, selection));
    kept.push_back(std::move(edge));
  }
  copy.children = std::move(kept);
  return copy;
}

struct IdleExclusions {
  std::mutex mutex;
  std::set<std::string> reported;
};

}  // namespace

void cut_excluded(Graph& graph, const std::vector<std::string>& exclude) {
  if (exclude.empty()) return;
  const Selection selection({}, exclude);
  if (selection.of("") == Selected::kNo)
    throw InvalidArgumentError("exclude names the whole state. Name the keys to leave out");
  graph.nodes[kRoot] = without_excluded(graph, kRoot, "", selection);
}

void warn_of_idle_exclusions(const std::vector<std::string>& exclude,
                             std::initializer_list<const std::vector<KeyEntry>*> keys) {
  if (exclude.empty()) return;
  const Selection selection({}, exclude);
  std::set<std::string_view> unmet(selection.exclusions().begin(), selection.exclusions().end());
  for (const auto* entries : keys) erase_met_prefixes(unmet, *entries);
  for (const std::string_view prefix : unmet) {
    auto& idle = process_local<IdleExclusions>();
    if (const std::scoped_lock lock(idle.mutex); !idle.reported.emplace(prefix).second) continue;
    log_warning(formatted("exclude names {}, but there is no such key. It takes whole segments",
                          quote(prefix)));
  }
}

}  // namespace torchcairn
