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

// Named numbers that tests read and set.
int64_t add(const std::string& name, int64_t amount = 1);
inline int64_t number(const std::string& name) { return add(name, 0); }
void raise_to(const std::string& name, int64_t value);

}  // namespace simulated
