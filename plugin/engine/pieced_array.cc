#include "engine/pieced_array.h"

#include "layout/box.h"

namespace torchcairn {

void PiecedArray::transfer(const Box& region, const HostView& host, const auto& copy) const {
  const Shape zero(shape().size(), 0);
  for (const Part& part : parts_) {
    if (const std::optional<Box> common = intersect(part.box, region)) {
      copy(*part.array, translate(*common, part.box.origin, zero),
           host.from(translate(*common, region.origin, zero).origin));
    }
  }
}

void PiecedArray::read(const Box& region, const HostView& out) const {
  transfer(region, out, copy_out);
}

void PiecedArray::write(const Box& region, const HostView& in) { transfer(region, in, copy_in); }

int64_t PiecedArray::version() const {
  int64_t sum = 0;
  for (const Part& part : parts_) sum += part.array->version();
  return sum;
}

void PiecedArray::mark_written() {
  for (const Part& part : parts_) part.array->mark_written();
}

}  // namespace torchcairn
