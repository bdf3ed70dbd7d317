#pragma once

#include "format/summary.h"

namespace torchcairn {

// Where the self-resuming loops are. A loop is known by its path: "fold/epoch" inside "fold".
class Loops {
 public:
  bool any_open() const { return !open_.empty(); }
  bool in_use() const { return !finished_.empty(); }
  bool is_outermost() const { return open_.size() == 1; }

  // Says whether the restored state was saved in this loop while code has run since the restore.
  // That code has run before, so the state must be restored once more.
  bool enter(const std::string& name);
  void leave();

  // The innermost loop's next round. Nothing if the restored run had left that loop for good.
  std::optional<int64_t> next_round();
  // Says whether the round counts. It does not if the state was rolled back during it.
  bool finish_round();

  // Every finished round of every loop is a step, so in a lone loop the step is the epoch.
  int64_t last_step() const { return steps_ - 1; }

  // For a round that was left early and counts all the same, as `record` has it.
  void count_round(const StepRecord& record);
  // For a step that is saved between or after loops.
  void note_step(int64_t step) { steps_ = step + 1; }

  void write_to(StepRecord& record) const;
  // `step` is the restored one.
  void resume(const StepRecord& record, int64_t step);

 private:
  struct Open {
    std::string path;
    bool skipped;
  };

  std::vector<Open> open_;
  std::map<std::string, int64_t> finished_;
  int64_t steps_ = 0;
  std::string active_;      // Where the latest round ran.
  std::string resumed_in_;  // Until that loop is entered.
  bool entered_any_ = false;
  bool rolled_back_ = false;
};

}  // namespace torchcairn
