#pragma once

#include <iterator>
#include <list>

#include "torchcairn/info.h"
#include "torchcairn/manager_options.h"
#include "torchcairn/status.h"
#include "torchcairn/traits.h"

namespace torchcairn {

class EpochLoop;
class ManagerCore;
struct StepOffer;

// For one step. The metadata replaces that in the manager's options, and the assets add to theirs.
struct StepOptions {
  bool force = false;  // Saves even if no save is due.
  Value metadata{};
  std::map<std::string, Asset> assets{};
};

// Saves, prunes and resumes the steps of one run, each in <directory>/<step>/.
//
// Thread-safe: calls take turns, and one from inside another, as from write_assets, is refused
// unless it only looks. Under a group, every rank makes the same calls in the same order, apart
// from the const ones. A background save's failure is thrown by the next save, wait or close. A
// save that finds another writer's commit throws ConflictError, and deletes nothing.
class TORCHCAIRN_API Manager {
 public:
  class Epochs;

  // Without a directory it takes one from TORCHCAIRN_ROOT.
  Manager(std::optional<std::string> directory, State state, ManagerOptions options = {});
  // Closes it, but can only log a failure. It does not touch a state from set_state(), whose
  // objects may be gone by then.
  ~Manager();
  Manager(const Manager&) = delete;
  Manager& operator=(const Manager&) = delete;

  void set_state(State state);

  // Restores `step`, or else the furthest sound checkpoint, and returns its step. Nothing if the
  // run has none. After a recovery checkpoint, that is the last finished epoch: see recovery().
  std::optional<int64_t> restore(std::optional<int64_t> step = {}, RestoreOptions options = {});
  // Of the last restore. A later one leaves what this refers to as it is.
  const Status& status() const;

  // Each says whether it saved. Metrics for the step that was last saved are added to it.
  bool save(int64_t step, const Metrics& metrics = {}, const StepOptions& options = {});
  // A point inside an epoch. Without `force`, it is saved only by time, overhead or a signal.
  bool save_recovery(int64_t epoch, int64_t batch, bool force = true);
  // Adds metrics to the epoch under way, or to the next step that is saved.
  void report(const Metrics& metrics);

  // For a range-for loop over the epochs that are left of `count`, or without an end. It resumes
  // first and saves after each. Loops that nest or follow each other need different names.
  Epochs epochs(std::optional<int64_t> count, const std::string& name = "epoch");

  // Whether a signal has come and been answered with a checkpoint. The same on all ranks. If the
  // program never asks, the end of epochs() or close() then exits with 128 plus the signal's
  // number.
  bool should_stop() const;
  // The point that the run resumed from, until that epoch is over.
  std::optional<Recovery> recovery() const;

  // Of the last save that has committed. It waits for nothing.
  std::optional<SaveCost> last_commit() const;

  // The queries below look at the disk, once the save in flight and its pruning have ended.
  std::vector<int64_t> steps() const;
  std::optional<int64_t> latest_step() const;
  std::optional<int64_t> best_step() const;
  std::optional<double> best_metric() const;
  // The latest whose parameters have not turned to NaN or infinity.
  std::optional<int64_t> last_finite_step() const;
  // The step's checkpoint. Throws NotFoundError.
  std::string path(int64_t step) const;
  std::optional<std::string> directory() const;

  // With `overlap`, returns when parameters and optimizer state may change.
  void wait_for_snapshot() const;
  // Returns when the save in flight is durable, the steps that are on their way from the nodes are
  // in the main directory, and old steps are pruned.
  void wait();
  // Saves the last step if it was not due and the state has not changed since, copies the newest
  // from the nodes, and waits. It takes no more saves. All ranks must call it.
  void close();

 private:
  // For a caller that holds the turn.
  std::optional<int64_t> restore_in_turn(std::optional<int64_t> step, RestoreOptions options);
  bool save_if(bool due, const Metrics& metrics = {}, const SaveOptions& extras = {});
  void prepare(bool is_complete);
  void close_with(bool may_use_state);
  void announce();
  void leave_if_preempted();

  std::unique_ptr<ManagerCore> core_;
  State state_;
  bool has_later_state_ = false;
  std::unique_ptr<StepOffer> offered_;  // For the step that save() was last given.
  RestoreOptions restore_options_;
  std::list<Status> statuses_ = {Status()};  // Each that differs from the one before.
};

// An epoch that is left by an exception, or by break without a report(), is not finished.
class TORCHCAIRN_API Manager::Epochs {
 public:
  class Iterator {
   public:
    int64_t operator*() const { return *loop_->epoch_; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !loop_->epoch_; }
    Iterator& operator++() {
      loop_->advance();
      return *this;
    }

   private:
    friend Epochs;
    explicit Iterator(Epochs* loop) : loop_(loop) {}
    Epochs* loop_;
  };

  ~Epochs();
  Epochs(const Epochs&) = delete;
  Epochs& operator=(const Epochs&) = delete;

  Iterator begin() { return Iterator(this); }
  static std::default_sentinel_t end() { return {}; }

 private:
  friend Manager;
  Epochs(Manager& manager, std::optional<int64_t> count, const std::string& name);
  void advance();
  void leave() noexcept;

  Manager& manager_;
  std::unique_ptr<EpochLoop> loop_;
  std::optional<int64_t> epoch_;
};

}  // namespace torchcairn
