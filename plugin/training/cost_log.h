#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "run/naming.h"
#include "save/save_meter.h"
#include "torchcairn/manager_options.h"

namespace torchcairn {

// What a manager's last few saves have cost this rank. Thread-safe.
class CostLog {
 public:
  // Training stands still for a save from now on, unless it does already.
  void begin_stall();
  void cancel_stall();
  // The save has ended, or has gone to the background.
  void add(const Position& position, std::shared_ptr<const SaveMeter> meter);
  // For an adapter that had more to do after that.
  void end_stall();

  // Of the last save, whether or not it has committed.
  struct Stall {
    double seconds;
    double seconds_ago;  // Of its beginning.
  };
  std::optional<Stall> last_stall() const;
  std::optional<SaveCost> last_commit() const;
  // The commits that no earlier call has returned, oldest first.
  std::vector<SaveCost> take_commits();

 private:
  struct Entry {
    Position position;
    Stopwatch since_start;
    double seconds_in_call;
    std::shared_ptr<const SaveMeter> meter;
    bool is_taken = false;

    std::optional<SaveCost> cost() const;
  };

  mutable std::mutex mutex_;
  std::optional<Stopwatch> stall_;
  std::deque<Entry> entries_;
};

}  // namespace torchcairn
