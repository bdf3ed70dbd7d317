// Pickled tensors as vertices.
#pragma once

#include "interop/archives/archive.h"
#include "interop/archives/contents.h"
#include "interop/archives/pickle.h"

namespace torchcairn::archives {

// Of any layout and class, also one that cannot be read.
bool is_tensor(const Item& item);

// Of a class such as torch.FloatStorage. Quantized elements count as their integers.
std::optional<DType> dtype_of_storage(std::string_view type);

class TensorReader {
 public:
  // All three must outlive it.
  TensorReader(Contents& contents, Archive& archive, const Pickle& pickle);

  VertexId add(const Item& tensor, const Place& place);
  // Nothing unless it is a plain dense tensor with data.
  std::optional<View> view_of(const Item& tensor) const;

 private:
  // A function that would make a tensor, and its arguments.
  struct Recipe {
    std::string_view function;
    const Item& arguments;
  };

  VertexId add_made(const Recipe& recipe, const Place& place);
  VertexId add_subclass(const Item& tensor, const Place& place);
  VertexId add_sparse(const Item& arguments, const Place& place);
  VertexId add_quantized(const Item& arguments, const Place& place);
  void add_part(VertexId whole, std::string_view name, const Item& part, const Place& place);
  std::optional<View> view_in(const Recipe& recipe) const;

  Contents& contents_;
  const Archive& archive_;
  bool is_big_endian_;
  bool has_partial_sums_;
};

}  // namespace torchcairn::archives
