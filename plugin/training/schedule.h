#pragma once

#include "base/stopwatch.h"
#include "group/operation.h"
#include "run/naming.h"
#include "torchcairn/manager_options.h"
#include "training/pace.h"
#include "training/signals.h"

namespace torchcairn {

// What the name of the run's metric says of where it comes from.
enum class MetricName : uint8_t { kEvaluation, kTraining, kLoss, kOther };

// When a manager's save is due, by steps, time, cost and signals, and what a signal means for the
// job. is_stopping() and should_stop() are thread-safe, and the rest is for one thread at a time.
class Schedule {
 public:
  // Catches the signals from now on. `run` names the run in messages, and is empty if there is
  // none. The options must outlive it.
  Schedule(const ManagerOptions& options, std::string run);
  ~Schedule() { finish_rounds(); }
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;

  // By every_steps, when the last save was of `last`.
  bool is_step_due(int64_t step, int64_t last) const;
  // Whether the next call needs a round between the ranks: only rank 0 has the clock and the
  // metrics, and any may have had a signal.
  bool needs_agreement() const { return always_agrees() || (pace_ && pace_->wants_check()); }
  // For each call. Rank 0's `wanted` counts. `is_busy` says whether a save would wait on this rank.
  bool is_due(const Position& position, bool wanted, const CostLog& costs,
              const std::function<bool()>& is_busy);
  void restart_clock() { since_save_ = {}; }

  // Whether the metric of a call at `step` would be an evaluation's, which can make a save due. One
  // that comes at every call, as a training loss does, cannot, unless its name says otherwise.
  bool takes_metric_for_evaluation(int64_t step) const;
  void note_call(int64_t step, bool has_metric);
  void note_restore(int64_t step, bool step_has_metric);

  bool has_signal() const { return signals_ && signals_->fired() != 0; }
  // Whether the ranks have heard of a signal, or the manager was closed after one.
  bool is_stopping() const { return stop_signal_ != 0; }
  // The same for the program, which thereby takes it on to stop.
  bool should_stop() const;
  // Once, if the process should end because a signal has come that the program knows nothing of.
  std::optional<int> take_exit_code();

  void finish_rounds();
  // The signals go back to the program.
  void release_signals();

 private:
  static constexpr int64_t kCallsOfEveryStep = 2;  // Two evaluations may follow each other.

  bool always_agrees() const;

  const ManagerOptions& options_;
  std::string run_;
  std::unique_ptr<SignalWatch> signals_;
  std::optional<GroupOperation> rounds_;
  Stopwatch since_save_;
  std::optional<Pace> pace_;
  MetricName metric_name_;
  int64_t calls_with_metric_ = kCallsOfEveryStep;  // In a row.
  int64_t last_call_ = 0;                          // Its step.
  std::atomic<int> stop_signal_ = 0;
  mutable std::atomic<bool> program_knows_ = false;
};

}  // namespace torchcairn
