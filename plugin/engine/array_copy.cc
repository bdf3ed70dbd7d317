#include "engine/array_copy.h"

#include "engine/pinned_memory.h"
#include "layout/box.h"

namespace torchcairn {

void copy_arrays(std::span<const ArrayCopy> copies, const IoOptions& options) {
  const Workload workload = Workload::plan(options, {});
  const size_t window = std::min(workload.window, workload.pinned);
  Scratch scratch;
  PinnedRing ring(workload.pinned);
  for (const ArrayCopy& copy : copies) {
    const DType dtype = copy.from->dtype();
    Device* const device = copy.to->device();
    if (const HostView* view = copy.from->host_view(); view != nullptr && device == nullptr) {
      const auto& [box, place] = copy.block;
      copy_in(*copy.to, {place, box.shape}, view->from(box.origin));
      continue;
    }
    const auto slab_elements = static_cast<int64_t>(window / element_size(dtype));
    for_each_slab(copy.block.box, slab_elements, [&](const Box& slab) {
      const size_t size = volume(slab.shape) * element_size(dtype);
      std::byte* room = device != nullptr ? ring.take_next(size, *device) : scratch.reserve(window);
      const auto staged = HostView::dense(room, dtype, slab.shape);
      copy_out(*copy.from, slab, staged);
      start_copy_in(*copy.to, translate(slab, copy.block.box.origin, copy.block.local_origin),
                    staged, ring.pending());
    });
  }
  ring.wait();
}

}  // namespace torchcairn
