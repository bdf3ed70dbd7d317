#include "engine/snapshot.h"

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "graph/keys.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {

Snapshot::Snapshot(std::vector<Part>& parts, Scratch& buffer, size_t threads) : threads_(threads) {
  size_t size = 0;
  const Array* device_array = nullptr;
  for (const Part& part : parts) {
    size += aligned_size(part.bytes());
    if (part.array->wants_pinned_memory()) device_array = part.array;
  }
  std::byte* room = buffer.reserve(size, device_array);
  originals_.reserve(parts.size());
  for (Part& part : parts) {
    originals_.push_back({part, part.array->version()});
    part.array = &copies_.emplace_back(room, part.stored_dtype, part.box.shape);
    part.local_origin.assign(part.local_origin.size(), 0);
    room += aligned_size(part.bytes());
  }
}

void Snapshot::copy(bool steady) {
  std::vector<std::pair<size_t, Box>> slabs;
  for (size_t i = 0; i < originals_.size(); ++i) {
    const Part& part = originals_[i].part;
    if (part.spec->traits.steady != steady) continue;
    for_each_slab(whole(part.box.shape),
                  static_cast<int64_t>(32 * kMiB / element_size(part.stored_dtype)),
                  [&](const Box& slab) { slabs.emplace_back(i, slab); });
  }
  parallel_for(slabs.size(), threads_, [&](size_t job, size_t) {
    const auto& [i, slab] = slabs[job];
    const Part& part = originals_[i].part;
    copy_out(*part.array, translate(slab, whole(slab.shape).origin, part.local_origin),
             copies_[i].host_view()->from(slab.origin));
  });
  for (const auto& [part, version] : originals_) {
    if (part.spec->traits.steady != steady || part.array->version() == version) continue;
    throw ConflictError(cat(key_text(part.key),
                            " changed while it was being copied, so nothing was ",
                            "saved. With overlap, call wait_for_snapshot() before changing ",
                            "parameters outside an optimizer step"));
  }
}

}  // namespace torchcairn
