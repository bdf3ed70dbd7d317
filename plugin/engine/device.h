// The engine's view of an accelerator: a queue of copies, which happen later and in order.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/pages.h"
#include "torchcairn/group.h"
#include "torchcairn/layout.h"

namespace torchcairn {

class Array;

// `count` runs of `run` bytes each, which start `step` bytes apart from a dense array's first.
struct Sample {
  const Array* array;
  size_t run;
  size_t count;
  size_t step;

  size_t bytes() const { return run * count; }
};

// Bytes on a device, through which its arrays travel between ranks.
class DeviceBuffer {
 public:
  virtual ~DeviceBuffer() = default;

  virtual Array& bytes() = 0;
  // Queue a copy between a region of an array that the device holds(), and the bytes from `offset`.
  virtual void pack(const Array& array, const Box& region, size_t offset) = 0;
  virtual void unpack(Array& array, const Box& region, size_t offset) = 0;
  // Broadcasts the first `size` bytes after what is queued, and waits for that.
  virtual void broadcast(Group& group, size_t size, int root) = 0;
};

// Thread-safe, and lives as long as the process.
class Device {
 public:
  virtual ~Device() = default;

  // Such as "cuda:1".
  virtual std::string name() const = 0;
  // Copies run beside the host only with this memory. `size` should be a power of two, since
  // PyTorch pins the next one anyway.
  virtual HostMemory allocate_pinned(size_t size) = 0;
  // The same, for much memory that is kept. It hardly holds up the program's use of the device.
  virtual HostMemory allocate_bulk_pinned(size_t size) = 0;
  // Gives a function that waits for the copies queued so far, and for no later one.
  virtual std::function<void()> mark() = 0;
  // What this thread's caller computes from now on starts after those copies. The host goes on.
  virtual void hold_back_caller() = 0;

  virtual bool holds(const Array& array) const = 0;
  // For engine/checksum.h, of an array that it holds. It lays the region's bytes out in rows, after
  // `lead` zeros, and queues the sum of each row's words times their factors into pinned `sums`.
  // False if it has no memory for that.
  virtual bool sum_rows(const Array& array, const Box& region, size_t lead,
                        std::span<int64_t> sums) = 0;
  // Whether all of a floating-point array that it holds lies strictly between -limit and limit. It
  // waits.
  virtual bool is_within(const Array& array, double limit) = 0;
  // Queues a copy of samples with one length of run, one after the other, into pinned `out`.
  virtual void gather(std::span<const Sample> samples, std::byte* out) = 0;
  virtual std::shared_ptr<DeviceBuffer> make_buffer(size_t size) = 0;
};

// Copies that are queued on any devices. Dropping it waits for them, so declare it after the memory
// that they use. For one thread at a time.
class PendingCopies {
 public:
  PendingCopies() = default;
  ~PendingCopies();
  PendingCopies(const PendingCopies&) = delete;
  PendingCopies& operator=(const PendingCopies&) = delete;

  // Call before queueing one. Null stands for the host, which needs no waiting.
  void add(Device* device);
  // From now on, wait() does not wait for what others queue.
  void seal();
  void wait();
  // For a queue that is stuck. Nothing will wait for the copies so far.
  void abandon();
  // See Device::hold_back_caller(). It covers the copies since the last seal().
  void hold_back_caller() const;

 private:
  std::vector<Device*> unmarked_;
  std::vector<std::function<void()>> marks_;
};

}  // namespace torchcairn
