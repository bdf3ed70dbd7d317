// What a rank tells the coordinator of its state.
#pragma once

#include "engine/tensor_slice.h"
#include "format/records.h"
#include "graph/keys.h"
#include "live/live_state.h"
#include "torchcairn/options.h"

namespace torchcairn {

struct OfferedState {
  LiveState live;
  std::optional<KeyIndex> keys;  // Of any graph with this outline, so its edges are not to be used.
  std::vector<TensorSlice> held;
};

// Walks the graph unless the keys are `known`. Throws UnsupportedError for a tensor that has
// no data.
OfferedState hold_state(LiveState described, std::optional<KeyIndex> known);

// Moves the vertices out. The holdings are parallel to the slices.
Offer take_offer(OfferedState& state, const SaveOptions& options);

}  // namespace torchcairn
