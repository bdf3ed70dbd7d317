// The state in an archive, as its readers collect it.
#pragma once

#include "checkpoint/source.h"
#include "interop/libtorch/view.h"

namespace torchcairn::libtorch {

// Where something lies in the state.
struct Place {
  std::string key{};
  size_t depth = 0;
};

class Contents {
 public:
  Graph graph;              // Without its tensors.
  std::vector<View> views;  // One for each of those.
  std::string producer;

  Omissions unreadable;  // Tensors that are left out, and the stand-ins.
  Omissions stand_ins;
  Omissions asides;  // What is left out and holds no tensor, so it needs no warning.

  // Readers call this for each step down. A pickle can share and contain itself, so it throws
  // UnsupportedError past the limits.
  Place enter(const Place& parent, std::string_view name);
  // The same, for bytes that they copy.
  void spend(size_t bytes);

  NodeId add_module(std::string type_name);
  // Equal views are tied. Throws CorruptionError if it is not valid.
  NodeId add_view(View view, const std::string& key);
  // A tensor that the archive holds as a plain number.
  NodeId add_scalar(DType dtype, std::string bytes);
  // For something that cannot be read, and that a restore must not pass over.
  NodeId add_stand_in(const std::string& key, const std::string& reason);

 private:
  NodeId add_tensor(View view);

  std::map<std::tuple<const zip::Record*, DType, int64_t, Shape, Shape>, TensorId> known_;
  uint64_t steps_ = 0;
  uint64_t bytes_ = 0;
};

}  // namespace torchcairn::libtorch
