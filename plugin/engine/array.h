// The engine's view of a live tensor. It knows nothing of PyTorch.
#pragma once

#include "engine/device.h"
#include "torchcairn/dtype.h"
#include "torchcairn/file_system.h"
#include "torchcairn/layout.h"

namespace torchcairn {

// Elements in host memory. `data` is the first one, and strides count elements.
struct HostView {
  std::byte* data = nullptr;
  DType dtype = DType::kUInt8;
  Shape strides{};

  static HostView dense(std::byte* data, DType dtype, const Shape& shape);
  // The view that starts at `point`.
  HostView from(const Shape& point) const;
};

// Where an array's elements lie. Addresses can be compared only within one `space`.
struct Footprint {
  const void* space = nullptr;
  uintptr_t first = 0;
  Shape strides{};  // In elements. None is negative.
};

// Keeps an eye on an array's memory, and does not keep it alive.
class WeakArray {
 public:
  virtual ~WeakArray() = default;

  // As Array::version(). Nothing once the memory has been freed.
  virtual std::optional<int64_t> version() const = 0;
  // The memory, as a dense array. Null if it has been freed, or has gaps.
  virtual std::shared_ptr<const Array> bytes() const = 0;
  virtual bool is_of(const Array& array) const = 0;
};

// Different regions may be read or written from different threads at once.
class Array {
 public:
  Array(DType dtype, Shape shape) : dtype_(dtype), shape_(std::move(shape)) {}
  virtual ~Array() = default;

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }

  // Null unless the elements can be used where they are.
  virtual const HostView* host_view() const { return nullptr; }

  // Of its first element, on whatever device. Null if it has none.
  virtual const void* address() const { return host_view() ? host_view()->data : nullptr; }

  // Nothing for an array that has no memory of its own.
  virtual std::optional<Footprint> footprint() const;
  // An array with this one's footprint and meaning in host memory, whose first element is at
  // `data`.
  virtual std::shared_ptr<Array> laid_over(std::byte* data) const;

  // Null for an array in host memory.
  virtual Device* device() const { return nullptr; }

  // Copy a region out and in, converting the dtype. On a device they only queue the copy.
  virtual void read(const Box& region, const HostView& out) const = 0;
  virtual void write(const Box& region, const HostView& in) = 0;

  // Calls `visit` for each array that holds some of its memory.
  virtual void for_each_part(const std::function<void(const Array&)>& visit) const { visit(*this); }

  // For a steady array: the same elements, in dense parts whose memory stays whatever the owner
  // does. It keeps nothing else of the owner's alive. Null if this array is like that already.
  virtual std::shared_ptr<Array> borrow() const { return nullptr; }
  // Lets the owner free an array on a device while copies of it are still queued.
  virtual void outlive_queued_copies() const {}

  // Null if it cannot be watched.
  virtual std::unique_ptr<WeakArray> weak() const { return nullptr; }
  // Grows when the owner changes the array in a way that can be noticed.
  virtual int64_t version() const { return 0; }
  // Tells the owner that the contents are about to be overwritten.
  virtual void mark_written() {}

 private:
  DType dtype_;
  Shape shape_;
};

// An array in host memory that somebody else owns. It converts no dtypes.
class HostArray final : public Array {
 public:
  HostArray(std::byte* data, DType dtype, const Shape& shape)
      : Array(dtype, shape), view_(HostView::dense(data, dtype, shape)) {}
  HostArray(HostView view, Shape shape)
      : Array(view.dtype, std::move(shape)), view_(std::move(view)) {}

  const HostView* host_view() const override { return &view_; }
  void read(const Box& region, const HostView& out) const override;
  void write(const Box& region, const HostView& in) override;

 private:
  HostView view_;
};

// Appends the stretches of memory that hold `region` in row-major order, as `dtype`. Returns false,
// appending nothing, if there are none or if they are too short to beat a copy.
bool append_direct_runs(const Array& array, const Box& region, DType dtype,
                        std::vector<MutableBytes>& runs);

// Array::read() and write(), but with memcpy where that will do. The copy is complete when
// `pending` has been waited for.
void start_copy_out(const Array& array, const Box& region, const HostView& out,
                    PendingCopies& pending);
void start_copy_in(Array& array, const Box& region, const HostView& in, PendingCopies& pending);

// The same, but complete on return.
void copy_out(const Array& array, const Box& region, const HostView& out);
void copy_in(Array& array, const Box& region, const HostView& in);
// Fills `out` with the bytes that `region` has from `offset` on, in row-major order and as `dtype`.
void copy_bytes_out(const Array& array, const Box& region, DType dtype, uint64_t offset,
                    MutableBytes out);

}  // namespace torchcairn
