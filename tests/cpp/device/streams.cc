// Streams, events, and which of them is current.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <thread>

#include "simulated.h"

namespace simulated {
namespace {

using Event = std::shared_future<void>;

class Queue {
 public:
  Queue() {
    std::thread([this] {
      while (true) next()();
    }).detach();
  }

  void push(std::function<void()> job) {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    pushed_.notify_one();
  }

 private:
  std::function<void()> next() {
    std::unique_lock lock(mutex_);
    pushed_.wait(lock, [&] { return !jobs_.empty(); });
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  std::mutex mutex_;
  std::condition_variable pushed_;
  std::deque<std::function<void()>> jobs_;
};

struct Shared {
  std::mutex mutex;
  std::unordered_map<c10::Stream, Queue> queues;
  std::map<std::string, int64_t> numbers;
};

// Never destroyed, since the streams' threads outlive main().
Shared& shared() {
  static auto* instance = new Shared();
  return *instance;
}

struct Current {
  c10::DeviceIndex device = 0;
  std::array<c10::StreamId, kDeviceCount> streams{};
};

Current& current() {
  thread_local Current own;
  return own;
}

c10::Device with_index(c10::Device device) {
  return device.has_index() ? device : current_device();
}

Event event_on(const c10::Stream& stream) {
  const auto reached = std::make_shared<std::promise<void>>();
  Event event = reached->get_future().share();
  enqueue(stream, [reached] { reached->set_value(); });
  return event;
}

bool is_reached(const Event& event) {
  return event.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }

  c10::Device getDevice() const override {
    check_driver();
    return current_device();
  }

  void setDevice(c10::Device device) const override {
    check_driver();
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    call_driver_or_abort();
    if (device.has_index()) current().device = device.index();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = current_device();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, with_index(device));
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return c10::Stream(c10::Stream::UNSAFE, with_index(device), add("streams"));
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = current_stream(stream.device());
    current().streams.at(stream.device_index()) = stream.id();
    return before;
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    check_driver();
    if (is_captured(stream.id())) add("broken captures");  // Nothing would join the waiter back.
    if (*event == nullptr) *event = new Event();
    *static_cast<Event*>(*event) = event_on(stream);
  }

  void block(void* event, const c10::Stream& stream) const override {
    enqueue(stream, [awaited = *static_cast<Event*>(event)] { awaited.wait(); });
  }

  bool queryEvent(void* event) const override { return is_reached(*static_cast<Event*>(event)); }

  void synchronizeEvent(void* event) const override {
    add("waits");
    make_unsafe_call();
    static_cast<Event*>(event)->wait();
    add("failed", number("failing kernels"));
    check_driver();
  }

  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    call_driver_or_abort();
    delete static_cast<Event*>(event);
  }

  bool queryStream(const c10::Stream& stream) const override {
    check_driver();
    make_unsafe_call();
    return is_reached(event_on(stream));
  }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    record_stream(memory, stream);
  }

  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    add("device waits");
    if (number("captured stream") != 0) add("broken captures");  // In any mode.
    for (c10::StreamId id = 0; id <= number("streams"); ++id)
      event_on(c10::Stream(c10::Stream::UNSAFE, with_index({kType, index}), id)).wait();
  }

  // Without `override`, since older versions of PyTorch do not ask.
  // NOLINTBEGIN(*-use-override, *-int-to-ptr)
  bool isStreamCapturing(const c10::Stream& stream) const { return is_captured(stream.id()); }
  void* getStreamNativeHandle(c10::Stream stream) const {
    return reinterpret_cast<void*>(stream.id());
  }
  // NOLINTEND(*-use-override, *-int-to-ptr)
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);  // NOLINT

}  // namespace

c10::Device current_device() { return {kType, current().device}; }

c10::Stream current_stream(c10::Device device) {
  device = with_index(device);
  return c10::Stream(c10::Stream::UNSAFE, device, current().streams.at(device.index()));
}

void enqueue(const c10::Stream& stream, std::function<void()> job) {
  const std::scoped_lock lock(shared().mutex);
  shared().queues[stream].push(std::move(job));
}

void synchronize(const c10::Stream& stream) {
  add("waits");
  make_unsafe_call();
  event_on(stream).wait();
}

void make_wait(const c10::Stream& waiting, const c10::Stream& other) {
  enqueue(waiting, [awaited = event_on(other)] { awaited.wait(); });
}

int64_t add(const std::string& name, int64_t amount) {
  const std::scoped_lock lock(shared().mutex);
  return shared().numbers[name] += amount;
}

void raise_to(const std::string& name, int64_t value) {
  const std::scoped_lock lock(shared().mutex);
  shared().numbers[name] = std::max(shared().numbers[name], value);
}

}  // namespace simulated
