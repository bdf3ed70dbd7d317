// Saves of one process run one after another, in call order: each first waits for the background
// save before it, and fails with that one's error if nobody has heard of it yet.
#pragma once

#include <atomic>

#include "base/parallel.h"
#include "checkpoint/save_job.h"

namespace torchcairn {

// Returns when the checkpoint is durable.
void save_now(SaveRequest request);

// Thread-safe. Dropping it does not stop the save, and a normal exit waits for it.
class BackgroundSave {
 public:
  // Whether the save ended, well or badly, within `seconds`.
  bool wait_for(double seconds) const { return task_->wait_for(seconds); }
  // Throws the save's failure, each time it is called.
  void wait();
  // Returns once the state may change.
  void wait_for_snapshot() const;

  // The caller takes it on to wait(), so that no other save is failed with this one's error.
  void adopt() { heard_ = true; }
  void disown() { heard_ = false; }

 private:
  friend std::shared_ptr<BackgroundSave> save_in_background(SaveRequest request);
  friend struct Lane;

  std::shared_ptr<Task> copying_;
  std::shared_ptr<Task> task_;
  std::atomic<bool> heard_ = false;
};

// Returns when the state has been copied; with `overlap`, all of it but the steady tensors.
std::shared_ptr<BackgroundSave> save_in_background(SaveRequest request);

// Waits for all background saves, and throws a failure that nobody has heard of.
void finish_background_saves();

}  // namespace torchcairn
