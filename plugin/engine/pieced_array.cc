#include "engine/pieced_array.h"

#include "layout/box.h"

namespace torchcairn {

void PiecedArray::transfer(const Box& region, const HostView& host, const auto& copy) const {
  const Shape zero(shape().size(), 0);
  for (const size_t found : index_.meeting(region)) {
    const Part& part = parts_[found];
    if (const std::optional<Box> common = intersect(part.box, region)) {
      const Box inside = translate(*common, part.box.origin, zero);
      copy(*part.array, inside, host.from(translate(*common, region.origin, zero).origin));
    }
  }
}

// The caller waits only for the prototype's device.
void PiecedArray::read(const Box& region, const HostView& out) const {
  transfer(region, out, [&](const Array& part, const Box& inside, const HostView& host) {
    is_queued(part) ? part.read(inside, host) : copy_out(part, inside, host);
  });
}

void PiecedArray::write(const Box& region, const HostView& in) {
  transfer(region, in, [&](Array& part, const Box& inside, const HostView& host) {
    is_queued(part) ? part.write(inside, host) : copy_in(part, inside, host);
  });
}

void PiecedArray::for_each_part(const std::function<void(const Array&)>& visit) const {
  for (const Part& part : parts_) part.array->for_each_part(visit);
}

std::shared_ptr<Array> PiecedArray::borrow() const {
  const auto borrowed = [](const std::shared_ptr<Array>& array) {
    const std::shared_ptr<Array> other = array->borrow();
    return other ? other : array;
  };
  std::vector<Part> parts = parts_;
  for (Part& part : parts) part.array = borrowed(part.array);
  return std::make_shared<PiecedArray>(shape(), borrowed(prototype_), std::move(parts));
}

int64_t PiecedArray::version() const {
  int64_t sum = prototype_->version();
  for (const Part& part : parts_) sum += part.array->version();
  return sum;
}

void PiecedArray::mark_written() {
  for (const Part& part : parts_) part.array->mark_written();
}

}  // namespace torchcairn
