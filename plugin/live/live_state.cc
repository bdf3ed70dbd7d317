#include "live/live_state.h"

#include "base/language.h"
#include "base/text.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {

std::vector<Block> whole_blocks(const Shape& shape) {
  std::vector<Block> blocks;
  if (volume(shape) > 0) blocks.push_back({whole(shape), Shape(shape.size(), 0)});
  return blocks;
}

std::vector<Block> LiveTensor::blocks() const {
  return sharding ? sharding->blocks : whole_blocks(array->shape());
}

void LiveState::draw_sketch() {
  if (!sketch) return;
  const auto add_vertices = std::move(sketch->add_vertices);
  add_vertices(*this);
  sketch.reset();
  finish();
}

TensorId LiveState::add_tensor(LiveTensor tensor, TensorTraits traits) {
  const Array& array = *tensor.array;
  TensorSpec spec{array.dtype(), array.dtype(), array.shape(), {}, traits};
  if (!is_valid_shape(spec.shape)) throw UnsupportedError("it has too many dimensions or elements");
  if (const Sharding* sharding = tensor.sharding.get()) {
    const bool both_empty = sharding->blocks.empty() && volume(array.shape()) == 0;
    if (array.shape() != sharding->local_shape && !both_empty) {
      throw InvalidArgumentError(
          formatted("its local shard has shape {}, but {} gives {} of {}. For shards of your own "
                    "sizes, use {}",
                    shape_text(array.shape()), sharding->layout, shape_text(sharding->local_shape),
                    shape_text(sharding->global_shape), spelt("Sharded", "sharded() with boxes")));
    }
    spec.shape = sharding->global_shape;
    spec.layout = sharding->layout;
  }
  tensors.push_back(std::move(tensor));
  return graph.add_tensor(std::move(spec));
}

}  // namespace torchcairn
