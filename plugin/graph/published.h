// What a model's own library does to a tensor when it writes the model, as a save has recorded it.
// The record lies among a module's versions: docs/internals/format.md has its form.
#pragma once

#include "graph/keys.h"

namespace torchcairn {

// The entries that are dicts, by the keys of the submodules and tensors that they speak of.
class PublishedForms {
 public:
  explicit PublishedForms(const Graph& graph);

  // Null if the record has no such field for that key.
  const Value* find(std::string_view key, std::string_view field) const;
  // The first key below `top` that has the field. Empty if there is none.
  std::string first_with(std::string_view field, std::string_view top) const;
  // Whether the library keeps the tensor in float32 when the model is cast to `dtype`.
  bool stays_float32(std::string_view key, DType dtype) const;

 private:
  std::map<std::string, Value, std::less<>> entries_;
};

}  // namespace torchcairn
