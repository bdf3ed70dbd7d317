#pragma once

#include "interop/convert/conversion.h"
#include "interop/safetensors/header.h"

namespace torchcairn::safetensors {

// The tensors of one model, under the names that its files give them. It notes in the conversion's
// report what it cannot take.
class NamedTensors {
 public:
  NamedTensors(Conversion& conversion, Names metadata)
      : conversion_(conversion), metadata_(std::move(metadata)) {}

  // Of tied tensors the first name is kept, which is the embedding's, as transformers expects.
  void add(const Conversion::Leaf& leaf, const std::string& name);

  // In the order in which they were added.
  const std::vector<TensorId>& tensors() const { return tensors_; }
  const std::string& name(TensorId tensor) const { return names_.at(tensor); }
  // The type that was asked for, or else that of all floating-point tensors but scalars.
  std::optional<DType> common_dtype() const;

  // Creates and finishes a file with some of the tensors. Several may be written at once.
  void write(const Location& file, std::vector<TensorId> tensors, const Workload& workload) const;

 private:
  // Why the leaf cannot be written, or empty if it can.
  std::string obstacle(const std::string& name, const Vertex& vertex) const;
  std::string header_for(const std::vector<TensorId>& tensors) const;

  Conversion& conversion_;
  Names metadata_;
  std::vector<TensorId> tensors_;
  std::map<TensorId, std::string> names_;
  std::map<std::string, Names> ties_;  // By the name that is kept.
};

}  // namespace torchcairn::safetensors
