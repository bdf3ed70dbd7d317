#pragma once

#include <string>
#include <string_view>
#include <unordered_set>

#include "torchcairn/dtype.h"
#include "torchcairn/layout.h"

namespace torchcairn {

// The name that safetensors has for a dtype. Empty if there is none.
std::string_view safetensors_dtype(DType dtype);
// safetensors counts float4 singly, where PyTorch counts pairs. Nothing if it has no such shape.
std::optional<Shape> safetensors_shape(DType dtype, Shape shape);

// Builds a safetensors header for tensors that follow each other without gaps. It appends text
// directly, because a JSON tree for 20,000 tensors costs more than writing their bytes.
class SafetensorsHeader {
 public:
  // `metadata` is the JSON text of an object of strings.
  explicit SafetensorsHeader(std::string_view metadata);

  // The name is changed if it is taken or is not valid text. A dtype that safetensors lacks becomes
  // bytes. Returns the tensor's offset from the end of the header.
  uint64_t add(std::string_view name, DType dtype, const Shape& shape);

  // The length field, the JSON and padding up to a multiple of `alignment`.
  std::string finish(size_t alignment) &&;

 private:
  std::string json_;
  std::unordered_set<std::string> names_;
  uint64_t data_size_ = 0;
};

}  // namespace torchcairn
