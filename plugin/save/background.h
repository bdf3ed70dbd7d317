// The process's work in the background: what a later save and a normal exit wait for.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "base/parallel.h"
#include "save/save_meter.h"

namespace torchcairn {

// Thread-safe. Dropping it does not stop the save.
class BackgroundSave {
 public:
  // Runs `write` once `copying`, which may be null, has ended.
  static std::shared_ptr<BackgroundSave> start(int rank, std::shared_ptr<Task> copying,
                                               std::shared_ptr<SaveMeter> meter,
                                               std::function<void()> write);

  // Runs `work` once `save` has committed, and not if it fails. Later saves wait for it.
  static std::shared_ptr<BackgroundSave> after(std::shared_ptr<BackgroundSave> save,
                                               std::function<void()> work);

  // Whether the save ended, well or badly, within `seconds`.
  bool wait_for(double seconds) const { return task_->wait_for(seconds); }
  // Waits for the end, whatever it is.
  void join() const { task_->join(); }
  // Throws the save's failure, each time it is called.
  void wait();
  // Waits, and leaves a failure for somebody else to hear of.
  bool succeeds() const;
  // Returns once the state may change.
  void wait_for_snapshot() const;
  std::shared_ptr<const SaveMeter> meter() const { return meter_; }

  // The caller takes it on to wait(), so that no other save is failed with this one's error.
  void adopt() { adopted_ = true; }
  void disown() { adopted_ = false; }

 private:
  friend class Backlog;

  int rank_ = 0;
  CallerId caller_ = current_caller();
  std::shared_ptr<Task> copying_;
  std::shared_ptr<Task> task_;
  std::shared_ptr<SaveMeter> meter_;
  std::atomic<bool> adopted_ = false;
  std::atomic<bool> is_reported_ = false;
  std::atomic<bool> logged_at_exit_ = false;
};

// For work that follows a save and cannot fail it, such as pruning.
std::shared_ptr<Task> start_chore(std::function<void()> work);

// Waits for the saves of the current caller and of `rank`. Throws a failure that nobody has heard
// of or will wait for.
void finish_saves_before(int rank);

// Whether that would have to wait for a save of `rank`.
bool has_saves_under_way(int rank);

// As finish_saves_before() for all saves, and waits for the chores too.
void finish_background_saves();

// Returns once no save of the process is copying live tensors.
void finish_snapshots();

// For a failure that can no longer be thrown to anyone. The process can then not exit with 0.
void log_lost_save(std::string_view failure);

// The process will exit with `code` instead of 0.
void forbid_successful_exit(int code);

// Waits for all, and logs each failure that nobody has heard of, once. Says whether the process has
// ever lost a save so. A normal exit calls it.
bool finish_for_exit();

}  // namespace torchcairn
