#include "base/call_lock.h"

#include <unistd.h>

#include "base/parallel.h"
#include "torchcairn/errors.h"

namespace torchcairn {

void CallLock::lock() {
  do {
    throw_if_cancelled();
    if (const int process = holder_process_; process != 0 && process != getpid()) {
      throw InvalidArgumentError(guarded_ +
                                 " was busy when this process was forked. Use it in the parent");
    }
    if (holder_ == std::this_thread::get_id()) {
      throw InvalidArgumentError(
          guarded_ + " is busy with the call that this one comes from. Call it when that is over");
    }
  } while (!mutex_.try_lock_for(std::chrono::milliseconds(50)));
  holder_process_ = getpid();
  holder_ = std::this_thread::get_id();
}

bool CallLock::try_lock() {
  if (holder_process_ != 0 || !mutex_.try_lock()) return false;
  holder_process_ = getpid();
  holder_ = std::this_thread::get_id();
  return true;
}

void CallLock::unlock() {
  holder_ = std::thread::id();
  holder_process_ = 0;
  mutex_.unlock();
}

}  // namespace torchcairn
