// at::Tensor as the engine's Array, and as a node of the live graph.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <unordered_map>

#include "checkpoint/restore.h"
#include "torchcairn/errors.h"

namespace torchcairn {

at::ScalarType scalar_type_of(DType dtype);
// Throws UnsupportedError.
DType dtype_of(at::ScalarType type);

// The tensor behind an array that came from this file. For a new one that is like a tensor in
// parts, it is flat, and holds them one after the other.
const at::Tensor& tensor_of(const Array& array);

// Makes tensors, on `device` where there is no live one to follow. Throws InvalidArgumentError.
ArrayFactory tensor_factory(const std::string& device);

class DeviceQueue;

// Adds tensors to a live state, finding ties. Use it on the thread that computes with them: work
// that is queued on that thread's stream by then is finished before they are copied.
class TensorAdder {
 public:
  explicit TensorAdder(LiveState& state) : state_(state) {}

  // Throws UnsupportedError or InvalidArgumentError with a message that lacks the key: see
  // with_key().
  TensorId add(const at::Tensor& tensor, TensorTraits traits = {},
               std::shared_ptr<const Sharding> sharding = nullptr);
  // The same for a tensor of which there are only `parts`, each with its origin in the whole.
  // `model` has their dtype and device.
  TensorId add_parts(const at::Tensor& model, const Shape& whole_shape,
                     const std::vector<std::pair<Shape, at::Tensor>>& parts, TensorTraits traits);

 private:
  std::shared_ptr<Array> array_of(const at::Tensor& tensor);

  LiveState& state_;
  std::unordered_multimap<const void*, TensorId> by_address_;
  std::map<std::pair<int, int>, std::shared_ptr<DeviceQueue>> queues_;
};

// Rethrows a failure to describe something, naming its key.
[[noreturn]] void with_key(const CheckpointError& error, std::string_view key);

}  // namespace torchcairn
