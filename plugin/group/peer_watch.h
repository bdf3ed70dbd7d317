#pragma once

#include <map>

#include "base/stopwatch.h"
#include "group/channel.h"

namespace torchcairn {

// For a rank whose part in a round is to wait for other ranks outside the store.
class PeerWatch {
 public:
  explicit PeerWatch(Channel& channel) : channel_(channel) {}

  // Call it often, with the ranks that are awaited now and a number that grows with the work.
  // Throws if the round has failed, if one of them is silent, or if the work has stalled.
  void check(const std::vector<int>& peers, uint64_t progress);

 private:
  Channel& channel_;
  WaitingTime waited_;
  double last_look_ = 0;
  double last_progress_ = 0;
  uint64_t progress_ = 0;
  std::map<int, Vitals> vitals_;
};

}  // namespace torchcairn
