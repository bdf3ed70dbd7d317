#pragma once

#include "engine/array.h"
#include "layout/box_index.h"

namespace torchcairn {

// A whole tensor of which this process has only some boxes, each in an array of its own. Regions
// are in the coordinates of the whole.
class PiecedArray final : public Array {
 public:
  struct Part {
    Box box;
    std::shared_ptr<Array> array;
  };

  // `prototype` has the dtype and the device of the parts, and may hold their memory.
  PiecedArray(Shape whole_shape, std::shared_ptr<Array> prototype, std::vector<Part> parts)
      : Array(prototype->dtype(), std::move(whole_shape)),
        prototype_(std::move(prototype)),
        parts_(std::move(parts)),
        index_(BoxIndex::of(parts_)) {}

  Array& prototype() const { return *prototype_; }
  const std::vector<Part>& parts() const { return parts_; }

  void read(const Box& region, const HostView& out) const override;
  void write(const Box& region, const HostView& in) override;
  Device* device() const override { return prototype_->device(); }
  void for_each_part(const std::function<void(const Array&)>& visit) const override;
  std::shared_ptr<Array> borrow() const override;
  int64_t version() const override;
  void mark_written() override;

 private:
  bool is_queued(const Array& part) const {
    return device() != nullptr && part.device() == device();
  }
  void transfer(const Box& region, const HostView& host, const auto& copy) const;

  std::shared_ptr<Array> prototype_;
  std::vector<Part> parts_;
  BoxIndex index_;
};

}  // namespace torchcairn
