#pragma once

#include "base/parallel.h"
#include "private/classes.h"

namespace torchcairn::ops {

// A call that can block. It runs on a thread of its own, so that Python stays free to log and to
// notice Ctrl-C. Python keeps the call's arguments until it has ended, so that thread is never the
// last owner of a Python object.
class CallTask : public torch::CustomClassHolder {
 public:
  explicit CallTask(std::function<c10::IValue()> work) : work_(std::move(work)) {}

  // A new thread is on device 0, but "cuda" and NCCL must mean the caller's `device`. The thread
  // takes the caller's streams too, since new tensors belong to those.
  void start(const Maybe<std::string>& device);
  // Whether the work has ended within `seconds`, or was never started.
  bool wait(double seconds) const { return !running_ || running_->wait_for(seconds); }
  void cancel() const;
  // Throws what the work threw. Call it once.
  c10::IValue take_result();

 private:
  std::function<c10::IValue()> work_;
  std::shared_ptr<Task> running_;
  std::shared_ptr<c10::IValue> result_ = std::make_shared<c10::IValue>();
};

template <typename Work>
Pointer<CallTask> task(Work work) {
  if constexpr (std::is_void_v<std::invoke_result_t<Work>>) {
    return task([work = std::move(work)] { return work(), c10::IValue(); });
  } else {
    return c10::make_intrusive<CallTask>(std::move(work));
  }
}

}  // namespace torchcairn::ops
