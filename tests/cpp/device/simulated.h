// An accelerator without hardware, which punishes what a GPU only sometimes does. Its work happens
// later, on a thread for each stream. The host cannot read its memory, and freed memory is
// overwritten and given out again at once. The product knows nothing of it.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <functional>
#include <string>

namespace simulated {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kDeviceCount = 2;

c10::Device current_device();
c10::Stream current_stream(c10::Device device);
// `job` must hold no tensor of the device: a real kernel keeps no memory alive either.
void enqueue(const c10::Stream& stream, std::function<void()> job);
void synchronize(const c10::Stream& stream);

// Where the bytes behind an address of the device are. Only jobs may use them.
void* real_address(const void* address);
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
bool has_allocated(c10::DeviceIndex device);
// Memory that this stream has been told of is freed only after the stream's work.
void record_stream(const c10::DataPtr& memory, const c10::Stream& stream);
void make_wait(const c10::Stream& waiting, const c10::Stream& other);

// A capture is global: it breaks if any thread that is not relaxed allocates or waits.
bool is_captured(c10::StreamId stream);
void make_unsafe_call();
// Throws after a kernel has failed, and in a forked child.
void check_driver();
// As PyTorch does in destructors.
void call_driver_or_abort() noexcept;
// How many bytes from there on were pinned by one call of the runtime.
size_t registered_from(const void* address);

// Named numbers that tests read and set.
int64_t add(const std::string& name, int64_t amount = 1);
inline int64_t number(const std::string& name) { return add(name, 0); }
void raise_to(const std::string& name, int64_t value);

}  // namespace simulated
