#include "private/task.h"

#include <c10/core/DeviceGuard.h>

namespace torchcairn::ops {

void CallTask::start(const Maybe<std::string>& device) {
  running_ = Task::start([work = std::exchange(work_, nullptr), device, result = result_] {
    c10::OptionalDeviceGuard guard;
    if (device) guard.reset_device(c10::Device(*device));
    *result = work();
  });
}

void CallTask::cancel() const {
  if (running_) running_->cancel();
}

c10::IValue CallTask::take_result() {
  if (running_) running_->get();
  return std::exchange(*result_, {});
}

void define_task(torch::Library& library) {
  library.class_<CallTask>("_Task")
      .def("start", &CallTask::start)
      .def("wait", &CallTask::wait)
      .def("cancel", &CallTask::cancel)
      .def("take_result", &CallTask::take_result);
}

}  // namespace torchcairn::ops
