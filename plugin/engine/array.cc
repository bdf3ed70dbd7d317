#include "engine/array.h"

#include <sys/mman.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// Shorter runs are faster to copy into one buffer than to hash and transfer one by one.
constexpr size_t kShortestDirectRun = 4096;
constexpr size_t kShortestMemcpyRun = 32;

// How a block splits into contiguous runs: one for each index into its first `outer_axes` axes.
struct RunShape {
  size_t outer_axes;
  size_t bytes;

  bool is_at_least(size_t shortest) const { return outer_axes == 0 || bytes >= shortest; }
};

RunShape runs_in_both(const Shape& shape, const HostView& a, const HostView& b) {
  int64_t length = 1;
  size_t axis = shape.size();
  for (; axis > 0; length *= shape[--axis]) {
    const bool adjacent = a.strides[axis - 1] == length && b.strides[axis - 1] == length;
    if (shape[axis - 1] != 1 && !adjacent) break;
  }
  return {axis, length * element_size(a.dtype)};
}

// Calls visit(offset in a, offset in b), in elements, for each run.
void for_each_run(const Shape& shape, size_t outer_axes, const Shape& a, const Shape& b,
                  const auto& visit) {
  Shape index(outer_axes, 0);
  int64_t in_a = 0;
  int64_t in_b = 0;
  while (true) {
    visit(in_a, in_b);
    size_t axis = outer_axes;
    for (; axis > 0 && ++index[axis - 1] == shape[axis - 1]; --axis) {
      index[axis - 1] = 0;
      in_a -= (shape[axis - 1] - 1) * a[axis - 1];
      in_b -= (shape[axis - 1] - 1) * b[axis - 1];
    }
    if (axis == 0) return;
    in_a += a[axis - 1];
    in_b += b[axis - 1];
  }
}

void copy_block(const Shape& shape, const HostView& from, const HostView& to) {
  if (from.dtype != to.dtype) {
    throw UnsupportedError(
        formatted("cannot convert {} to {}", dtype_name(from.dtype), dtype_name(to.dtype)));
  }
  if (volume(shape) == 0) return;
  const RunShape runs = runs_in_both(shape, from, to);
  const auto size = static_cast<int64_t>(element_size(from.dtype));
  for_each_run(shape, runs.outer_axes, from.strides, to.strides,
               [&](int64_t source, int64_t target) {
                 std::memcpy(to.data + target * size, from.data + source * size, runs.bytes);
               });
}

// An ordinary store first fetches its cache line, and between short rows the processor does not
// fetch ahead. So whole lines go past the cache, which is twice as fast. False if that cannot be.
bool stream_rows([[maybe_unused]] const Shape& shape, [[maybe_unused]] const HostView& from,
                 [[maybe_unused]] const HostView& to) {
#ifdef __SSE2__
  constexpr int64_t kLine = 64;
  constexpr int64_t kFewestBytes = 64 * 1024;
  const RunShape runs = runs_in_both(shape, from, to);
  const auto size = static_cast<int64_t>(element_size(to.dtype));
  const auto is_whole_lines = [&](int64_t stride) { return stride * size % kLine == 0; };
  if (runs.outer_axes == 0 || volume(shape) * size < kFewestBytes || runs.bytes % kLine != 0 ||
      reinterpret_cast<uintptr_t>(to.data) % kLine != 0 ||
      !std::ranges::all_of(std::span(to.strides).first(runs.outer_axes), is_whole_lines)) {
    return false;
  }
  for_each_run(shape, runs.outer_axes, from.strides, to.strides,
               [&](int64_t source, int64_t target) {
                 const auto* in = reinterpret_cast<const __m128i*>(from.data + source * size);
                 auto* out = reinterpret_cast<__m128i*>(to.data + target * size);
                 for (size_t i = 0; i < runs.bytes / sizeof *out; ++i)
                   _mm_stream_si128(out + i, _mm_loadu_si128(in + i));
               });
  _mm_sfence();  // Other threads need not see such stores before it.
  return true;
#else
  return false;
#endif
}

const HostView* view_for_memcpy(const Array& array, const Box& region, const HostView& other) {
  const HostView* view = array.host_view();
  const bool suits = view != nullptr && view->dtype == other.dtype &&
                     runs_in_both(region.shape, *view, other).is_at_least(kShortestMemcpyRun);
  return suits ? view : nullptr;
}

}  // namespace

HostView HostView::dense(std::byte* data, DType dtype, const Shape& shape) {
  return {data, dtype, dense_strides(shape)};
}

HostView HostView::from(const Shape& point) const {
  return {data + offset_of(point, strides) * element_size(dtype), dtype, strides};
}

std::optional<Footprint> Array::footprint() const {
  const HostView* view = host_view();
  if (view == nullptr) return std::nullopt;
  return Footprint{nullptr, reinterpret_cast<uintptr_t>(view->data), view->strides};
}

std::shared_ptr<Array> Array::laid_over(std::byte* data) const {
  return std::make_shared<HostArray>(
      HostView{data, dtype(), footprint().value_or(Footprint()).strides}, shape());
}

void HostArray::read(const Box& region, const HostView& out) const {
  copy_block(region.shape, view_.from(region.origin), out);
}

void HostArray::write(const Box& region, const HostView& in) {
  copy_block(region.shape, in, view_.from(region.origin));
}

bool append_direct_runs(const Array& array, const Box& region, DType dtype,
                        std::vector<MutableBytes>& runs) {
  const HostView* view = array.host_view();
  if (view == nullptr || view->dtype != dtype) return false;
  const RunShape shape = runs_in_both(region.shape, *view, *view);
  if (!shape.is_at_least(kShortestDirectRun)) return false;
  const auto size = static_cast<int64_t>(element_size(dtype));
  std::byte* first = view->data + offset_of(region.origin, view->strides) * size;
  for_each_run(
      region.shape, shape.outer_axes, view->strides, view->strides,
      [&](int64_t offset, int64_t) { runs.emplace_back(first + offset * size, shape.bytes); });
  return true;
}

void start_copy_out(const Array& array, const Box& region, const HostView& out,
                    PendingCopies& pending) {
  if (const HostView* view = view_for_memcpy(array, region, out)) {
    copy_block(region.shape, view->from(region.origin), out);
  } else {
    pending.add(array.device());
    array.read(region, out);
  }
}

void start_copy_in(Array& array, const Box& region, const HostView& in, PendingCopies& pending) {
  if (const HostView* view = view_for_memcpy(array, region, in)) {
    const HostView target = view->from(region.origin);
    if (!stream_rows(region.shape, in, target)) copy_block(region.shape, in, target);
  } else {
    pending.add(array.device());
    array.write(region, in);
  }
}

void copy_out(const Array& array, const Box& region, const HostView& out) {
  PendingCopies pending;
  start_copy_out(array, region, out, pending);
  pending.wait();
}

void copy_bytes_out(const Array& array, const Box& region, DType dtype, uint64_t offset,
                    MutableBytes out) {
  const size_t size = element_size(dtype);
  PendingCopies pending;
  std::byte* next = out.data();
  for_each_box_between(region, static_cast<int64_t>(offset / size),
                       static_cast<int64_t>((offset + out.size()) / size), [&](const Box& part) {
                         start_copy_out(array, part, HostView::dense(next, dtype, part.shape),
                                        pending);
                         next += volume(part.shape) * size;
                       });
  pending.wait();
}

void copy_in(Array& array, const Box& region, const HostView& in) {
  PendingCopies pending;
  start_copy_in(array, region, in, pending);
  pending.wait();
}

}  // namespace torchcairn
