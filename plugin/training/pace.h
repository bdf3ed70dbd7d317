#pragma once

#include "torchcairn/value.h"
#include "training/cost_log.h"

namespace torchcairn {

// When the option `overhead` makes a save due: once the last save's stall is that share of the time
// since it began, and no rank would have to wait. A check between the ranks costs time too, so most
// calls go without one. All ranks make the same calls.
class Pace {
 public:
  explicit Pace(double overhead) : overhead_(overhead) {}

  bool wants_check() const { return calls_to_skip_ == 0; }
  void skip_call() { calls_to_skip_ = std::max<int64_t>(calls_to_skip_ - 1, 0); }

  // The parts of a check, in order. The second and third are for rank 0.
  Value offer(const CostLog& costs, bool is_busy) const;
  void take(const Value& offer);
  Value decide(const CostLog& costs);
  // Says whether a save is due. `seconds` is what the check has cost.
  bool follow(const Value& decision, double seconds);

 private:
  // What the ranks have offered. One that comes early waits for the others, as it would in the next
  // step anyway, so a check costs what it costs the quickest.
  struct Offers {
    double longest_stall = 0;
    double quickest_checks = std::numeric_limits<double>::infinity();
    bool is_any_busy = false;
  };

  double overhead_;
  int64_t calls_to_skip_ = 0;
  int64_t calls_per_check_ = 1;
  int64_t checks_ = 0;  // Since the last that made a save due, like the next.
  double seconds_in_checks_ = 0;
  Stopwatch since_check_;
  Offers offers_;
};

}  // namespace torchcairn
