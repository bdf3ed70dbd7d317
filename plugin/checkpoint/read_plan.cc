#include "checkpoint/read_plan.h"

#include <algorithm>

#include "checkpoint/live_state.h"

namespace torchcairn {

ReadPlan ReadPlan::of_everything(const Graph& saved) {
  ReadPlan plan{KeyIndex(saved)};
  for (TensorId tensor = 0; tensor < saved.tensors.size(); ++tensor) plan.add_whole(saved, tensor);
  return plan;
}

void ReadPlan::add_whole(const Graph& saved, TensorId tensor) {
  add(tensor, whole_blocks(saved.tensors[tensor].shape));
}

ReadPlan ReadPlan::share_of(const Graph& saved, int rank, int ranks) const {
  ReadPlan share{keys};
  std::vector<uint64_t> loads(ranks);
  for (const ReadRequest& request : requests) {
    const auto idlest = std::ranges::min_element(loads);
    *idlest += saved.tensors[request.tensor].stored_bytes();
    if (idlest - loads.begin() == rank) share.requests.push_back(request);
  }
  return share;
}

}  // namespace torchcairn
