// The manners that an accelerator asks of a library with threads of its own: the right device, no
// harm to a graph capture, and no abort once the device has failed.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include "engine/device.h"

namespace torchcairn {

// Makes a device current, and lets this thread allocate and wait while another captures a graph.
// PyTorch's guards end the process if the device fails under them, and this does not.
class DeviceScope {
 public:
  explicit DeviceScope(c10::Device device);
  // The stream becomes current too.
  explicit DeviceScope(const c10::Stream& stream);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  c10::Device device_before_;
  std::optional<c10::Stream> stream_before_;
  int capture_mode_before_;
};

c10::Stream current_stream(c10::Device device);

bool is_captured(const c10::Stream& stream);
// Throws UnsupportedError while that stream is captured into a graph.
void refuse_capture(const c10::Stream& stream);
// What is queued on `waiting` from now on starts after all that `other` has by now.
void make_wait(const c10::Stream& waiting, const c10::Stream& other);
// Gives a function that waits for all that the stream has by now.
std::function<void()> mark_on(const c10::Stream& stream);

// From PyTorch's cache, for copies on that stream. It is quick to get again.
HostMemory allocate_cached_pinned(size_t size, const c10::Stream& stream);
// The pages are made before the driver is asked, whose lock holds up every launch of a kernel.
HostMemory allocate_bulk_pinned(size_t size, const c10::Stream& stream);

// A device may still be copying to or from such a tensor, which only the host can wait for.
bool is_pinned(const at::Tensor& tensor);
// Waits for what is queued on this thread's stream of each device that is in use.
void wait_for_caller();

}  // namespace torchcairn
