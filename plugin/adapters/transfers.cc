#include "adapters/transfers.h"

#include <ATen/ops/empty.h>

#include "base/limits.h"

namespace torchcairn {
namespace {

// The most that the host gathers or scatters at a time.
constexpr auto kLongestStretch = static_cast<int64_t>(kMiB);
// Gaps go along with a download, unless they are most of it and it would take longer than a call.
constexpr int64_t kSparsestStretch = 8;
constexpr auto kCheapStretch = static_cast<int64_t>(64 * kKiB);

// From its first element to its last.
int64_t elements_spanned(const at::Tensor& tensor) {
  int64_t length = 1;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    length += (tensor.size(axis) - 1) * tensor.stride(axis);
  return length;
}

// The memory that a tensor on a device spans, and a twin of both in host memory.
struct MirroredSpan {
  explicit MirroredSpan(const at::Tensor& tensor)
      : on_device(tensor.as_strided({elements_spanned(tensor)}, {1})),
        on_host(at::empty(on_device.sizes(), at::dtype(tensor.dtype()))),
        twin(on_host.as_strided(tensor.sizes(), tensor.strides())) {
    on_device._set_conj(false);
    on_device._set_neg(false);
    twin._set_conj(tensor.is_conj());
    twin._set_neg(tensor.is_neg());
  }

  at::Tensor on_device;
  at::Tensor on_host;
  at::Tensor twin;
};

// Halves both sides across the device's longest stride, until `copy` takes the parts.
void copy_in_halves(const at::Tensor& on_device, const at::Tensor& host,
                    bool (*copy)(const at::Tensor&, const at::Tensor&)) {
  if (copy(on_device, host)) return;
  int64_t axis = -1;
  for (int64_t other = 0; other < on_device.dim(); ++other) {
    if (on_device.size(other) == 1) continue;
    if (axis < 0 || on_device.stride(other) > on_device.stride(axis)) axis = other;
  }
  const int64_t half = on_device.size(axis) / 2;
  copy_in_halves(on_device.slice(axis, 0, half), host.slice(axis, 0, half), copy);
  copy_in_halves(on_device.slice(axis, half), host.slice(axis, half), copy);
}

bool download_span(const at::Tensor& source, const at::Tensor& host) {
  const int64_t length = elements_spanned(source);
  const int64_t bytes = length * source.element_size();
  const bool is_sparse = length > kSparsestStretch * source.numel();
  if (bytes > (is_sparse ? kCheapStretch : kLongestStretch)) return false;
  const MirroredSpan span(source);
  span.on_host.copy_(span.on_device);
  host.copy_(span.twin);
  return true;
}

// What lies in the gaps belongs to others, so an upload has none.
bool upload_span(const at::Tensor& target, const at::Tensor& host) {
  if (is_direct_copy(target, host)) {
    target.copy_(host, /*non_blocking=*/true);
    return true;
  }
  if (!target.is_non_overlapping_and_dense() ||
      target.numel() * target.element_size() > kLongestStretch) {
    return false;
  }
  const MirroredSpan span(target);
  span.twin.copy_(host);
  span.on_device.copy_(span.on_host);
  return true;
}

}  // namespace

bool is_direct_copy(const at::Tensor& on_device, const at::Tensor& host) {
  return on_device.is_contiguous() && host.is_contiguous() &&
         on_device.scalar_type() == host.scalar_type() && !on_device.is_conj() &&
         !on_device.is_neg() && !on_device._is_zerotensor();
}

void Transfers::download(const at::Tensor& source, const at::Tensor& host) {
  const auto gather_there = [&] {
    const at::Tensor gathered = at::empty(host.sizes(), host.options().device(source.device()));
    host.copy_(gathered.copy_(source), /*non_blocking=*/host.is_contiguous());
  };
  if (is_direct_copy(source, host)) {
    host.copy_(source, /*non_blocking=*/true);
  } else if (source._is_zerotensor()) {
    host.zero_();
  } else if (!try_with_temporaries(gather_there)) {
    copy_in_halves(source, host, download_span);
  }
}

void Transfers::upload(const at::Tensor& target, const at::Tensor& host) {
  // The gaps between the host's rows go along, which is quicker than closing them there.
  const auto scatter_there = [&] {
    const int64_t length = elements_spanned(host);
    const at::Tensor arrived = at::empty({length}, host.options().device(target.device()));
    arrived.copy_(host.as_strided({length}, {1}), /*non_blocking=*/true);
    target.copy_(arrived.as_strided(host.sizes(), host.strides()));
  };
  if (is_direct_copy(target, host) || !try_with_temporaries(scatter_there))
    copy_in_halves(target, host, upload_span);
}

bool Transfers::try_with_temporaries(const std::function<void()>& work) {
  if (is_full_) return false;
  try {
    work();
    return true;
  } catch (const c10::OutOfMemoryError&) {
    is_full_ = true;
    return false;
  }
}

}  // namespace torchcairn
