#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <thread>

namespace torchcairn {

// A mutex for calls that take long. Where a plain one would block for ever, lock() throws:
// InvalidArgumentError if this thread holds it already, or if a fork has left its holder behind,
// and CancelledError if the waiting task is cancelled.
class CallLock {
 public:
  // `guarded` names what is busy while the lock is held, as in "the manager".
  explicit CallLock(std::string guarded) : guarded_(std::move(guarded)) {}

  void lock();
  bool try_lock();
  void unlock();

 private:
  std::string guarded_;
  std::timed_mutex mutex_;
  std::atomic<std::thread::id> holder_;
  std::atomic<int> holder_process_ = 0;
};

}  // namespace torchcairn
