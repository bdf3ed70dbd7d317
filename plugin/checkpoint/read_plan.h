#pragma once

#include "engine/reader.h"
#include "graph/keys.h"

namespace torchcairn {

// What to read of a saved graph's tensors. Without arrays, the bytes are checked and dropped.
struct ReadPlan {
  KeyIndex keys;
  std::vector<ReadRequest> requests{};

  static ReadPlan of_everything(const Graph& saved);

  void add(TensorId tensor, std::vector<Block> blocks, Array* array = nullptr) {
    requests.push_back({tensor, keys.key_of(tensor), array, std::move(blocks)});
  }
  void add_whole(const Graph& saved, TensorId tensor);

  // What falls to `rank` when each request goes to the one of `ranks` that has the least so far.
  ReadPlan share_of(const Graph& saved, int rank, int ranks) const;
};

}  // namespace torchcairn
