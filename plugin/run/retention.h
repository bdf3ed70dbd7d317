// Which steps a manager's run keeps.
#pragma once

#include "run/history.h"

namespace torchcairn {

// What the options let go, oldest first. The latest step and the last finite one always stay, and
// so do all steps while none has the metric of keep_best. So does what a step that stays rests on.
// `unsound` has the save ids of anchors that are no use to fall back to.
std::vector<Step> expired_steps(const History& history, const ManagerOptions& options,
                                const std::set<std::string>& unsound = {});

// The best metrics of a run, with those of saves that are still under way.
class Leaders {
 public:
  Leaders() = default;
  Leaders(const Ranking& ranking, size_t count)
      : metric_(ranking.metric), sign_(count > 0 && ranking.maximizes() ? -1 : 1), count_(count) {}

  // Whether a new step with these would be among the best.
  bool admits(const Metrics& metrics) const;
  // Says whether it is.
  bool add(int64_t step, const Metrics& metrics);
  void remove(int64_t step);
  bool has(int64_t step) const;

 private:
  std::string metric_;
  double sign_ = 1;
  size_t count_ = 0;
  std::vector<std::pair<double, int64_t>> best_;  // In order, with the lowest best.
};

}  // namespace torchcairn
