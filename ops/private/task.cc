#include "private/task.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace torchcairn::ops {
namespace {

// The device and the streams of one thread, for another to take. A device can fail at any moment.
// Work on the host must go on then, and work on that device reports the failure by itself.
class CallersDevice {
 public:
  explicit CallersDevice(const Maybe<std::string>& name) {
    if (!name) return;
    try {
      const c10::impl::VirtualGuardImpl devices(device_.emplace(*name).type());
      for (c10::DeviceIndex index = 0; index < devices.deviceCount(); ++index)
        streams_.push_back(devices.getStream({devices.type(), index}));
    } catch (const c10::Error&) {
      device_.reset();
    }
  }

  // The thread ends with its work, so nothing is set back, which could abort on a failed device.
  void make_current() const {
    if (!device_) return;
    try {
      const c10::impl::VirtualGuardImpl devices(device_->type());
      devices.exchangeDevice(*device_);
      for (const c10::Stream& stream : streams_) devices.exchangeStream(stream);
    } catch (const c10::Error&) {  // NOLINT(*-empty-catch)
    }
  }

 private:
  std::optional<c10::Device> device_;
  std::vector<c10::Stream> streams_;
};

}  // namespace

void CallTask::start(const Maybe<std::string>& device) {
  running_ = Task::start(
      [work = std::exchange(work_, nullptr), device = CallersDevice(device), result = result_] {
        device.make_current();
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
