// Threads live only as long as the work that they do, so an idle process has none to fork.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

namespace torchcairn {

// The cores that this process may run on.
size_t available_cores();

// Calls work(job, worker) for each job in [0, jobs), in order of starting, on up to `threads`
// threads, the caller's among them. After a failure no job starts, and the first is rethrown.
void parallel_for(size_t jobs, size_t threads, const std::function<void(size_t, size_t)>& work);

// Throws CancelledError if this thread works for a Task that was cancelled.
void throw_if_cancelled();
// The same, all through a pause.
void sleep_unless_cancelled(double seconds);

// Stands for the user's thread that this one works for: itself, or the one that started its Task
// or its parallel_for().
using CallerId = uint64_t;
CallerId current_caller();

// Says that the work for the current caller has got further, as the end of each job does.
void note_progress();
// A number that changes when it has. For any thread to read.
uint64_t progress_of(CallerId caller);

// Work on a thread of its own. All methods are thread-safe; dropping a Task does not stop it.
class Task {
 public:
  // `work` is destroyed before the task counts as done.
  static std::shared_ptr<Task> start(std::function<void()> work);

  // Whether the work ended within `seconds`. In a forked child it counts as ended.
  bool wait_for(double seconds) const;
  // Waits for the end, unless the waiting thread's own task is cancelled first.
  void join() const;
  // Joins, then throws what the work threw.
  void get() const;
  void cancel() { cancelled_ = true; }

  // Use start().
  Task();

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable ended_;
  bool done_ = false;
  std::exception_ptr failure_;
  std::atomic<bool> cancelled_ = false;
  int process_;
};

}  // namespace torchcairn
