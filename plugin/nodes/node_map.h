#pragma once

#include "group/operation.h"
#include "storage/location.h"

namespace torchcairn {

// Which ranks share a directory. Those that do are one node, whatever their host names say. It is
// found anew in each life of a job, so a directory that was copied to another node confuses nobody.
class NodeMap {
 public:
  // Leaves the operation's last round to the caller. Creates `directory`.
  static NodeMap discover(GroupOperation& operation, const Location& directory);

  int count() const { return static_cast<int>(ranks_.size()); }
  int node_of(int rank) const { return nodes_.at(rank); }
  // In order. The first acts for the node where one is enough.
  const std::vector<int>& ranks_on(int node) const { return ranks_.at(node); }
  // Shares out work: the rank on `node` whose turn it is.
  int rank_on(int node, size_t turn) const { return ranks_on(node)[turn % ranks_on(node).size()]; }
  bool is_first(int rank) const { return ranks_on(node_of(rank))[0] == rank; }

 private:
  std::vector<int> nodes_;
  std::vector<std::vector<int>> ranks_;
};

}  // namespace torchcairn
