// at::Tensor as a vertex of the live graph, and as what a restore makes.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <unordered_set>

#include "adapters/tensor_array.h"
#include "restore/restore.h"
#include "torchcairn/errors.h"

namespace torchcairn {

// The tensor behind an array that came from this file. For a new one that is like a tensor in
// parts, it is flat, and holds them one after the other.
const at::Tensor& tensor_of(const Array& array);

// The device that `name` means on this thread, such as "cuda:1" for "cuda". Throws
// InvalidArgumentError.
c10::Device device_named(const std::string& name);

// Makes tensors, on `device` where there is no live one to follow. Throws InvalidArgumentError.
ArrayFactory tensor_factory(const std::string& device);

// Adds tensors to a live state, finding ties. Use it on the thread that computes with them: work
// that is queued on that thread's stream by then is finished before they are copied.
class TensorAdder {
 public:
  // Without `will_copy` it leaves every stream alone, so it may be used during a graph capture.
  explicit TensorAdder(LiveState& state, bool will_copy = true);

  // Throws UnsupportedError or InvalidArgumentError with a message that lacks the key: see
  // with_key().
  TensorId add(const at::Tensor& tensor, TensorTraits traits = {},
               std::shared_ptr<const Sharding> sharding = nullptr);
  // The same for a tensor of which there are only `parts`, each with its origin in the whole.
  // `model` has their dtype and device.
  TensorId add_parts(const at::Tensor& model, const Shape& whole_shape,
                     const std::vector<std::pair<Shape, at::Tensor>>& parts, TensorTraits traits);
  // See TensorArray::watch().
  void watch(TensorId tensor, const at::Tensor& owner);

 private:
  std::shared_ptr<Array> array_of(const at::Tensor& tensor);

  LiveState& state_;
  bool will_copy_;
  ska::flat_hash_map<const void*, TensorId> last_at_address_;
  std::vector<TensorId> previous_at_address_;  // For each tensor, or kNoId.
  std::unordered_set<c10::Device> ordered_;
  bool has_waited_ = false;
};

// Rethrows a failure to describe something, naming its key.
[[noreturn]] void with_key(const CheckpointError& error, std::string_view key);

}  // namespace torchcairn
