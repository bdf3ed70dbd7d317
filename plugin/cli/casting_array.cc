#include "cli/casting_array.h"

#include <algorithm>

#include "analysis/numbers.h"
#include "layout/box.h"

namespace torchcairn::cli {
namespace {

constexpr int64_t kElementsPerSlab = 4096;

// Either view may be strided, so each slab is gathered, converted while dense, and scattered.
void cast(const Shape& shape, const HostView& from, const HostView& to) {
  const int64_t room = std::min(volume(shape), kElementsPerSlab);
  if (room == 0) return;
  std::vector<std::byte> staged(room * std::max(element_size(from.dtype), element_size(to.dtype)));
  std::vector<double> numbers(room);
  for_each_slab(whole(shape), room, [&](const Box& slab) {
    HostArray(staged.data(), from.dtype, slab.shape)
        .write(whole(slab.shape), from.from(slab.origin));
    if (from.dtype != to.dtype) {
      const std::span<double> wide(numbers.data(), volume(slab.shape));
      widen(from.dtype, staged.data(), wide);
      narrow(wide, to.dtype, staged.data());
    }
    HostArray(staged.data(), to.dtype, slab.shape).read(whole(slab.shape), to.from(slab.origin));
  });
}

}  // namespace

CastingArray::CastingArray(DType dtype, const Shape& shape)
    : Array(dtype, shape),
      memory_(allocate_pages(volume(shape) * element_size(dtype))),
      view_(HostView::dense(memory_.get(), dtype, shape)) {}

void CastingArray::read(const Box& region, const HostView& out) const {
  cast(region.shape, view_.from(region.origin), out);
}

void CastingArray::write(const Box& region, const HostView& in) {
  cast(region.shape, in, view_.from(region.origin));
}

}  // namespace torchcairn::cli
