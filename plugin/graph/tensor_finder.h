#pragma once

#include <unordered_map>

#include "graph/graph.h"

namespace torchcairn {

// Looks up the tensors of one graph by key. It indexes all keys only when many are asked for.
class TensorFinder {
 public:
  // kNoId if there is none.
  TensorId find(const Graph& graph, const std::string& key);

 private:
  std::unordered_map<std::string, TensorId> known_;
  bool knows_all_ = false;
};

}  // namespace torchcairn
