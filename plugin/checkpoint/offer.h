// What a rank tells the coordinator of its state.
#pragma once

#include "checkpoint/live_state.h"
#include "engine/tensor_slice.h"
#include "format/records.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Of a live graph, or of any with the same outline. Their edges are not to be used.
using SharedEntries = std::shared_ptr<const std::vector<KeyEntry>>;

struct OfferedState {
  LiveState live;
  SharedEntries entries;  // Owns the keys of the slices.
  std::vector<TensorSlice> held;
};

// It walks the graph unless it is given the entries. Throws UnsupportedError for a tensor that has
// no data.
OfferedState hold_state(LiveState described, SharedEntries entries);

// It takes the nodes. The holdings are parallel to the slices.
Offer take_offer(OfferedState& state, const SaveOptions& options);

}  // namespace torchcairn
