#pragma once

#include "base/call_lock.h"
#include "base/stopwatch.h"
#include "checkpoint/restore.h"
#include "checkpoint/save.h"
#include "manager/history_guard.h"
#include "manager/loops.h"
#include "manager/pruner.h"
#include "manager/resume_point.h"
#include "manager/signals.h"

namespace torchcairn {

class NodeTier;

// All that a manager does, apart from describing live objects and applying results to them.
//
// The const methods are local and thread-safe, but for restored() and recovery(). For those and all
// others, hold turn(). Under a group, every rank makes the same calls to them in the same order.
class ManagerCore {
 public:
  // Without a directory, here or in the environment, it saves and restores nothing.
  // Pass `describe` to have the state checked before anything is opened. Otherwise each save checks
  // the exclusions.
  ManagerCore(std::optional<std::string> directory, ManagerOptions options,
              const std::function<LiveState()>& describe = {});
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
  // These three look at the disk once the save in flight and its pruning have ended. They do not
  // throw its failure.
  History history() const;
  Best best() const;
  // Throws NotFoundError if there is no such step.
  std::string path(int64_t step) const;

  // `options` with the manager's own group, timeout, exclusions and I/O, as restore() has them.
  RestoreOptions restore_options(RestoreOptions options) const;
  // Restores `step`, or else the furthest sound checkpoint. Nothing if the run has none.
  std::optional<Restored> restore(std::optional<int64_t> step,
                                  const std::function<const LiveState&()>& describe,
                                  RestoreRequest request);
  // Where the last restore went.
  const std::optional<Position>& restored() const { return restored_; }
  // The recovery point that training resumes from, until its epoch is over.
  std::optional<Recovery> recovery() const;

  // Saving takes two calls, so that nothing is described for a save that is not due. When one of
  // these returns true, call save().
  bool step_is_due(int64_t step, bool force);
  // Whether step_is_due() would return false without waiting for anything.
  bool can_skip_at_once(int64_t step) const;
  bool recovery_is_due(Recovery point, bool force);
  // `extras` adds its metadata and assets to those of the options.
  void save(std::function<LiveState()> describe, const Metrics& metrics, const SaveOptions& extras);
  // After the save that was due has met with UnsupportedError: saves its step with stand-ins for
  // what cannot be stored, and waits for that. It prunes nothing, and the step can be saved again.
  void save_what_can_be_stored(std::function<LiveState()> describe, const Metrics& metrics,
                               const SaveOptions& extras);

  // Starts to pin the memory for the first snapshot of a state on accelerators. It does nothing
  // after a save, or after a call with a state that `is_complete`. It throws no CheckpointError.
  void prepare(const std::function<LiveState()>& describe, bool is_complete);

  // Adds metrics to the next save.
  void report(const Metrics& metrics);
  // Whether a signal has come, and its checkpoint is durable or about to be made.
  bool should_stop() const { return stopping_; }

  // Null if no save is in flight.
  std::shared_ptr<BackgroundSave> in_flight() const;
  // Both wait for the pruning and the copies from the nodes too, and throw the failure of the save
  // in flight, once.
  void wait();
  // Also copies the newest step from the nodes, which takes all ranks. While `is_unwinding` from an
  // error they may never come, so it waits for them only briefly, and logs a failure to meet.
  void close(bool is_unwinding = false);

 private:
  friend class EpochLoop;
  bool needs_first_restore() const { return directory_ && !resumed_; }
  bool enter_loop(const std::string& name) { return loops_.enter(name); }
  std::optional<int64_t> next_round(std::optional<int64_t> count);
  bool finish_round(bool is_last);
  void leave_loop();

  // In manager_resume.cc.
  void open();
  Value open_directory();
  void warn_if_not_fresh(const History& history);
  void check_has_step(int64_t step, const std::vector<ResumePoint>& order) const;
  std::vector<ResumePoint> agree_on_order(std::optional<int64_t> step, History& found);
  std::optional<Restored> restore_point(const ResumePoint& point,
                                        const std::function<const LiveState&()>& describe,
                                        const RestoreRequest& request) const;
  void continue_from(const ResumePoint& point, const Restored& result,
                     const std::vector<ResumePoint>& order, History found, bool is_chosen);
  void note_restored(const Position& position, const Restored& result);
  void finish_pruning(const Position& restored);

  StepRecord take_due(const Metrics& metrics);
  SaveRequest request_for(StepRecord record, std::function<LiveState()> describe,
                          const SaveOptions& extras, bool prunes);
  History look(const Location& directory) const;
  bool is_wanted(int64_t step) const;
  bool is_due(const Position& position, bool wanted);
  void check_writable() const;
  bool agree_if_due(const Position& position, bool wanted);
  bool is_writer() const;
  void settle() const;
  void collect_save();
  void set_in_flight(std::shared_ptr<BackgroundSave> save);
  void wait_for_pruning_if_blocking() const;
  void persist_at_close(bool is_unwinding);
  void warn_if_unranked(const StepRecord& record);
  GroupOperation operation(const std::string& topic) const;

  ManagerOptions options_;
  std::optional<Location> directory_;
  mutable CallLock turn_{"the manager"};
  // These three are shared with the save in flight.
  std::shared_ptr<HistoryGuard> guard_;
  std::shared_ptr<Pruner> pruner_;
  std::shared_ptr<NodeTier> nodes_;  // Null without a node directory.
  std::unique_ptr<SignalWatch> signals_;
  std::optional<GroupOperation> checks_;  // In which the ranks agree whether a save is due.

  std::optional<Position> committed_;  // Or restored: what the next save continues.
  std::optional<Position> restored_;
  std::optional<Position> due_;
  std::optional<StepRecord> attempted_;
  std::optional<Position> flying_;
  mutable std::mutex in_flight_mutex_;  // For readers that do not hold the turn.
  std::shared_ptr<BackgroundSave> in_flight_;
  mutable std::mutex last_look_mutex_;
  mutable History last_look_;  // Only of an object store.

  Loops loops_;
  Metrics reported_;
  Stopwatch since_save_;
  bool in_restored_epoch_ = false;
  bool resumed_ = false;
  bool is_prepared_ = false;
  bool has_checked_state_ = false;
  bool warned_of_unranked_step_ = false;
  bool warned_of_other_checkpoints_ = false;
  std::atomic<bool> stopping_ = false;
  bool closed_ = false;
};

}  // namespace torchcairn
