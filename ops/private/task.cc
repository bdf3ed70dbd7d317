#include "private/task.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace torchcairn::ops {
namespace {

// This thread's, on every device of that type.
std::vector<c10::Stream> current_streams(c10::DeviceType type) {
  const c10::impl::VirtualGuardImpl devices(type);
  std::vector<c10::Stream> streams;
  for (c10::DeviceIndex index = 0; index < devices.deviceCount(); ++index)
    streams.push_back(devices.getStream({type, index}));
  return streams;
}

}  // namespace

void CallTask::start(const Maybe<std::string>& device) {
  const auto streams =
      device ? current_streams(c10::Device(*device).type()) : std::vector<c10::Stream>();
  running_ = Task::start([work = std::exchange(work_, nullptr), device, streams, result = result_] {
    // The thread ends with the work, so nothing is set back, which could abort on a failed device.
    if (device) {
      const c10::impl::VirtualGuardImpl devices(c10::Device(*device).type());
      devices.exchangeDevice(c10::Device(*device));
      for (const c10::Stream& stream : streams) devices.exchangeStream(stream);
    }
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
