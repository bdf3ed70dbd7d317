#pragma once

#include "match/rank_choice.h"
#include "match/results.h"

namespace torchcairn {

// The parts that one call of match() works with. Each uses only those before it.
struct Matching {
  Matching(const Graph& saved_graph, const Graph& live_graph, const MatchOptions& options);

  const MatchOptions& options;
  Match match;
  RankChoice ranks;
  std::vector<KeyEntry> live_entries;
  SavedView saved;
  LiveView live;
  Ledger ledger;
  Reads reads;
  Results results;
};

}  // namespace torchcairn
