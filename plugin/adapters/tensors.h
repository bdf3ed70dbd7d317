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

// The tensor behind an array that came from this file.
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

 private:
  LiveState& state_;
  std::unordered_multimap<const void*, TensorId> by_address_;
  std::map<std::pair<int, int>, std::shared_ptr<DeviceQueue>> queues_;
};

// Rethrows a failure to describe something, naming its key.
[[noreturn]] void with_key(const CheckpointError& error, std::string_view key);

}  // namespace torchcairn
