// Which checkpoints a follower would rather serve than the one that it has.
#pragma once

#include "manager/history.h"

namespace torchcairn {

struct Candidate {
  Location location;
  HistoryEntry entry;
};

// For one thread at a time.
class Candidates {
 public:
  Candidates(Location run, bool wants_best) : run_(std::move(run)), wants_best_(wants_best) {}

  // The most wanted first. Throws if the run cannot be listed.
  std::vector<Candidate> find(const std::optional<HistoryEntry>& served);

 private:
  std::vector<const HistoryEntry*> in_order() const;
  bool may_replace(const HistoryEntry& entry, const HistoryEntry& served) const;

  Location run_;
  bool wants_best_;
  History history_;
};

}  // namespace torchcairn
