#include "adapters/device_runtime.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <atomic>

#include "base/limits.h"
#include "base/process_local.h"
#include "engine/array.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using c10::impl::VirtualGuardImpl;

// What PyTorch does not offer for every accelerator. CUDA's runtime has it, and so have those that
// follow CUDA's under a prefix of their own. A function that the process lacks is null.
struct VendorRuntime {
  static constexpr int kRelaxedCapture = 2;
  static constexpr unsigned kForAllDevices = 1;

  static const VendorRuntime& get() {
    static const VendorRuntime runtime;
    return runtime;
  }

  template <typename Function>
  static Function* find(const std::string& name) {
    const c10::DeviceType type = at::getAccelerator().value_or(at::kCPU);
    const bool is_hip = type == at::kCUDA && at::detail::getCUDAHooks().hasROCM();
    const std::string prefix = is_hip ? "hip" : c10::DeviceTypeName(type, /*lower_case=*/true);
    return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, (prefix + name).c_str()));
  }

  // Each returns 0 for success.
  int (*exchange_capture_mode)(int*) = find<int(int*)>("ThreadExchangeStreamCaptureMode");
  int (*capture_status)(void*, int*) = find<int(void*, int*)>("StreamIsCapturing");
  int (*pin)(void*, size_t, unsigned) = find<int(void*, size_t, unsigned)>("HostRegister");
  int (*unpin)(void*) = find<int(void*)>("HostUnregister");
  int (*clear_error)() = find<int()>("GetLastError");
};

// Returns the mode that the thread had.
int exchange_capture_mode(int mode) {
  if (const auto exchange = VendorRuntime::get().exchange_capture_mode) exchange(&mode);
  return mode;
}

// The oldest versions of PyTorch can neither say, nor name the stream to the runtime.
bool is_capturing(const auto& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else if constexpr (requires { stream.native_handle(); }) {
    int status = 0;
    if (const auto ask = VendorRuntime::get().capture_status) ask(stream.native_handle(), &status);
    return status != 0;
  }
  return false;
}

// PyTorch frees events and pinned memory in destructors that call the driver, and so ends the
// process after a device has failed. They are left alone then.
template <typename Resource>
std::shared_ptr<Resource> freed_unless_failed(Resource resource, const c10::Stream& stream) {
  return {new Resource(std::move(resource)), [stream](Resource* owned) {
            try {
              const DeviceScope scope(stream.device());
              stream.query();
              delete owned;
            } catch (const std::exception&) {  // NOLINT(*-empty-catch)
            }
          }};
}

// Each use of an event is in a scope. Without one, CUDA's events switch back to a new thread's
// device 0, and so make a context there in every rank.
std::shared_ptr<c10::Event> event_on(const c10::Stream& stream) {
  const DeviceScope scope(stream.device());
  const auto event = freed_unless_failed(c10::Event(stream.device_type()), stream);
  event->record(stream);
  return event;
}

}  // namespace

DeviceScope::DeviceScope(c10::Device device)
    : device_before_(VirtualGuardImpl(device.type()).exchangeDevice(device)),
      capture_mode_before_(exchange_capture_mode(VendorRuntime::kRelaxedCapture)) {}

DeviceScope::DeviceScope(const c10::Stream& stream) : DeviceScope(stream.device()) {
  stream_before_ = VirtualGuardImpl(stream.device_type()).exchangeStream(stream);
}

DeviceScope::~DeviceScope() {
  exchange_capture_mode(capture_mode_before_);
  try {
    const VirtualGuardImpl devices(device_before_.type());
    if (stream_before_) devices.exchangeStream(*stream_before_);
    // Asking throws where switching would abort. Only this way of switching makes no context.
    if (devices.getDevice() != device_before_) devices.uncheckedSetDevice(device_before_);
  } catch (const std::exception&) {  // NOLINT(*-empty-catch): the next use reports the failure.
  }
}

c10::Stream current_stream(c10::Device device) {
  return VirtualGuardImpl(device.type()).getStream(device);
}

bool is_captured(const c10::Stream& stream) {
  const DeviceScope scope(stream.device());
  return is_capturing(stream);
}

void refuse_capture(const c10::Stream& stream) {
  if (!is_captured(stream)) return;
  throw UnsupportedError(
      "its stream is being captured into a graph, whose replays would save and restore nothing. "
      "Checkpoint outside of the capture");
}

void make_wait(const c10::Stream& waiting, const c10::Stream& other) {
  const DeviceScope scope(other.device());
  event_on(other)->block(waiting);
}

std::function<void()> mark_on(const c10::Stream& stream) {
  return [queued = event_on(stream), device = stream.device()] {
    const DeviceScope scope(device);
    queued->synchronize();
  };
}

HostMemory allocate_cached_pinned(size_t size, const c10::Stream& stream) {
  const DeviceScope scope(stream);
  const auto bytes = freed_unless_failed(
      at::empty({static_cast<int64_t>(size)}, at::dtype(at::kByte).pinned_memory(true)), stream);
  return {bytes, static_cast<std::byte*>(bytes->data_ptr())};
}

HostMemory allocate_bulk_pinned(size_t size, const c10::Stream& stream) {
  const VendorRuntime& runtime = VendorRuntime::get();
  if (runtime.pin == nullptr || runtime.unpin == nullptr || runtime.clear_error == nullptr)
    return allocate_cached_pinned(size, stream);
  const HostMemory pages = allocate_pages(size);
  for (size_t offset = 0; offset < size; offset += 4 * kKiB) pages.get()[offset] = std::byte();
  const DeviceScope scope(stream.device());
  if (runtime.pin(pages.get(), size, VendorRuntime::kForAllDevices) == 0)
    return {pages.get(), [pages, &runtime](std::byte* data) { runtime.unpin(data); }};
  runtime.clear_error();  // Some platforms cannot pin memory that exists.
  return allocate_cached_pinned(size, stream);
}

bool is_pinned(const at::Tensor& tensor) {
  // A child that was forked after the driver had started cannot use it, and has no queue either.
  struct Driver {
    std::atomic<bool> is_out_of_reach = false;
  };
  auto& driver = process_local<Driver>();
  if (!tensor.is_cpu() || tensor.numel() == 0 || tensor._is_zerotensor() || driver.is_out_of_reach)
    return false;
  try {
    return at::globalContext().isPinnedPtr(tensor.const_data_ptr());
  } catch (const c10::Error&) {
    driver.is_out_of_reach = true;
    return false;
  }
}

void wait_for_caller() {
  const at::AcceleratorHooksInterface& hooks = at::globalContext().getAcceleratorHooksInterface();
  const c10::DeviceType type = at::getAccelerator(/*checked=*/true).value_or(at::kCPU);
  for (c10::DeviceIndex index = 0; index < at::accelerator::deviceCount(); ++index) {
    if (!hooks.hasPrimaryContext(index)) continue;
    const c10::Stream caller = current_stream({type, index});
    refuse_capture(caller);
    mark_on(caller)();
  }
}

}  // namespace torchcairn
