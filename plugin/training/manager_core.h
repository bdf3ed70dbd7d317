#pragma once

#include "base/call_lock.h"
#include "run/run.h"
#include "save/save.h"
#include "training/loops.h"
#include "training/missed_assets.h"
#include "training/repeated_step.h"
#include "training/schedule.h"
#include "training/unsaved_step.h"

namespace torchcairn {

// All that a manager does, apart from describing live objects and applying results to them. The Run
// keeps the steps, the Schedule says when to save, and this has the save in flight and the loops.
//
// The const methods are local and thread-safe, but for restored(), recovery(), need_of(),
// only_extras_are_due() and has_unsaved_step(). For those and all others, hold turn(). Under a
// group, every rank makes the same calls to them in the same order.
class ManagerCore {
 public:
  using Describe = std::function<LiveState()>;

  // Without a directory, here or in the environment, an optional one saves and restores nothing.
  // Pass `describe` to have the state checked before anything is opened. Otherwise each save checks
  // the exclusions. With a library's naming, that library decides which steps are saved and kept.
  ManagerCore(std::optional<std::string> directory, ManagerOptions options,
              const Describe& describe = {}, Naming naming = {});
  // Does not wait for a save in flight. That goes on, and the next save or the exit reports its
  // failure.
  ~ManagerCore();
  ManagerCore(const ManagerCore&) = delete;
  ManagerCore& operator=(const ManagerCore&) = delete;

  // Hold it across calls that belong together, such as step_is_due() and save().
  CallLock& turn() const { return turn_; }

  const ManagerOptions& options() const { return options_; }
  const std::optional<Location>& directory() const { return directory_; }
  struct Best {
    std::optional<int64_t> step;
    std::optional<double> metric;
  };
  // These four look at the disk once the save in flight and its pruning have ended. They do not
  // throw its failure.
  History history() const;
  Best best() const;
  std::optional<int64_t> last_finite_step() const;
  // Throws NotFoundError if there is no such step.
  std::string path(int64_t step) const;

  // `options` with the manager's own group, timeout, exclusions and I/O, as restore() has them.
  RestoreOptions restore_options(RestoreOptions options) const;
  // Restores `step`, or else the furthest sound checkpoint. Nothing if the run has none.
  std::optional<Restored> restore(std::optional<int64_t> step,
                                  const std::function<const LiveState&()>& describe,
                                  RestoreRequest request);
  // Call it once the live objects have what restore() has returned.
  void finish_restore();
  // For a library, in place of restore(). It then reads from run().
  std::optional<ShownFiles> choose(std::optional<int64_t> step, std::optional<int64_t> before,
                                   const FileRequest& request);
  const Run& run() const { return *run_; }
  // Before the restore of a step that the user has named, and after check_unsaved_step(): whether
  // to save() first, since an epoch that was reported before a break is among the best.
  bool unsaved_best_is_due();
  // What the next save continues.
  std::optional<Position> furthest() const {
    return position_in_flight_ ? position_in_flight_ : committed_;
  }
  // Where the last restore went.
  const std::optional<Position>& restored() const { return restored_; }
  // The recovery point that training resumes from, until its epoch is over.
  std::optional<Recovery> recovery() const;

  // Saving takes two calls, so that nothing is described for a save that is not due. When one of
  // these returns true, call save(). Metrics for the step that was last saved are added to it. If
  // that step is forced and the call `has_extras`, save() is due to add those, and nothing else.
  bool step_is_due(int64_t step, bool force, const Metrics& metrics = {}, bool has_extras = false);
  bool recovery_is_due(Recovery point, bool force);
  // Then the manager's own metadata and assets are not wanted.
  bool only_extras_are_due() const { return due_extras_ && !due_; }
  // For an adapter to which a thread, or a metric's value, is dear. With kNothing, step_is_due()
  // would return false at once. Unless it is kMetrics, NaN may stand for the run's metric.
  enum class Need : uint8_t { kNothing, kCall, kMetrics };
  Need need_of(int64_t step, bool has_metric) const;
  // `extras` adds its metadata and assets to those of the options. Of `wishes`, a library sets the
  // step's name, whether it is the best, and the housekeeping.
  void save(Describe describe, const Metrics& metrics, const SaveOptions& extras,
            const StepPlan& wishes = {});
  // After the save that was due has met with UnsupportedError: saves its step with stand-ins for
  // what cannot be stored, and waits for that. It prunes nothing, and the step can be saved again.
  void save_what_can_be_stored(Describe describe, const Metrics& metrics,
                               const SaveOptions& extras);

  // Starts to pin the memory for the first snapshot of a state on accelerators, or with `overhead`
  // to make it ready for any. It does nothing
  // after a save, or after a call with a state that `is_complete`. It throws no CheckpointError.
  void prepare(const Describe& describe, bool is_complete);

  // Adds metrics to the next save.
  void report(const Metrics& metrics);

  // Whether a signal has come, and its checkpoint is durable or about to be made.
  bool should_stop() const { return schedule_.should_stop(); }
  // Call it after each save() and close(), without the turn. Once a signal has been answered, it
  // runs the program's own handlers, but for those of `skipped`.
  void hand_on_signals(const std::vector<int>& skipped = {}) const;
  // Call it when a loop has ended, and after close(). If it gives a code, end the process with
  // that.
  std::optional<int> take_exit_code() { return schedule_.take_exit_code(); }

  // A library tells it when its own work for a save begins. An adapter takes the commits for
  // `on_commit` from it.
  CostLog& costs() const { return costs_; }

  // An adapter adds what it has to leave out itself, and raises them after a save and after
  // close().
  MissedAssets& missed_assets() { return missed_assets_; }

  // Null if no save is in flight.
  std::shared_ptr<BackgroundSave> in_flight() const;
  // Waits for the pruning and the copies from the nodes too, and throws the failure of the save
  // in flight, once.
  void wait();

  // Closing takes up to four calls, in this order. Unless it is clean, the other ranks may never
  // come, so this rank waits for them only briefly, and logs a failure to meet.
  enum class Closing : uint8_t { kClean, kAtExit, kUnwinding };
  bool has_unsaved_step() const;
  // If so: sees whether the state is still that step's. It is local, and throws no CheckpointError.
  void check_unsaved_step(const Describe& describe);
  // Meets the other ranks, if there is anything to do. When it returns true, call save().
  bool last_step_is_due(Closing closing);
  // Copies the newest step from the nodes, and waits as wait() does.
  void close(Closing closing = Closing::kClean);

 private:
  friend class EpochLoop;
  bool needs_first_restore() const { return run_ && !has_resumed_; }
  std::optional<int64_t> next_round(std::optional<int64_t> count);
  bool finish_round(bool is_last);
  void leave_loop();

  void check_writable() const;
  bool is_first_rank() const { return !options_.save.group || options_.save.group->rank() == 0; }
  bool is_librarys() const { return run_ && !run_->naming().is_own(); }
  struct Call {
    bool is_wanted = false;
    bool is_forced = false;
    bool has_extras = false;
    Metrics metrics{};
  };
  bool is_due(const Position& position, Call call);
  // Says whether extras are due.
  bool repeat_step(const Position& position, Call call);
  void add_extras(const Describe& describe, const SaveOptions& extras);
  StepRecord record_of(const Position& position, const Loops& loops) const;
  StepPlan take_due(const Metrics& metrics);
  SaveRequest request_for(StepPlan plan, Describe describe, const SaveOptions& extras);
  void note_metrics(int64_t step, const Metrics& metrics);
  void warn_if_misnamed();
  UnsavedStep::Obstacle meet_to_close(Closing closing, const UnsavedStep::Obstacle& own);
  void settle() const;
  void settle_missed_assets(const Position& position);
  void collect_save();
  void set_in_flight(std::shared_ptr<BackgroundSave> save);

  ManagerOptions options_;
  std::optional<Location> directory_;
  mutable CallLock turn_{"the manager"};
  Schedule schedule_;
  mutable CostLog costs_;
  std::shared_ptr<Baseline> baseline_;  // Only with deltas.
  std::unique_ptr<Run> run_;            // Null without a directory.

  std::optional<Position> committed_;  // Or restored: what the next save continues.
  std::optional<Position> restored_;
  std::optional<Position> rolled_back_from_;  // Until the next call to save.
  std::optional<StepPlan> due_;
  std::optional<Position> due_extras_;  // The step that is to get them.
  bool is_forced_ = false;              // By the program, in the last call to save a step.
  std::optional<StepPlan> attempted_;
  std::optional<StepRecord> last_tried_;  // A retry of that step keeps its metrics.
  std::optional<Position> position_in_flight_;
  mutable std::mutex in_flight_mutex_;  // For readers that do not hold the turn.
  std::shared_ptr<BackgroundSave> in_flight_;

  Loops loops_;
  Metrics reported_;
  bool has_new_report_ = false;
  StateWatch watch_;
  std::optional<UnsavedStep> unsaved_;
  MissedAssets missed_assets_;

  bool has_resumed_ = false;    // A restore or a save has been tried.
  bool has_committed_ = false;  // `committed_` is a step that this manager has saved or restored.
  bool in_restored_epoch_ = false;
  bool is_prepared_ = false;
  bool has_checked_state_ = false;
  bool awaits_finite_step_ = false;       // The run is new, and its weights had no NaN at first.
  std::optional<int64_t> misnamed_step_;  // The last, if it has metrics but not the run's.
  bool may_be_misnamed_ = true;           // No step has had that metric, and nothing has been said.
  bool is_closing_ = false;
  bool has_met_ = false;
  std::optional<Failure> closing_failure_;
  bool closed_ = false;
};

}  // namespace torchcairn
