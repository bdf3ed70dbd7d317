// What a rank tells the coordinator of its state.
#pragma once

#include "checkpoint/live_state.h"
#include "engine/tensor_slice.h"
#include "format/records.h"
#include "torchcairn/options.h"

namespace torchcairn {

struct OfferedState {
  LiveState live;
  std::vector<KeyEntry> entries;  // Owns the keys of the slices.
  std::vector<TensorSlice> held;  // Parallel to the offer's holdings.
};

// Among several ranks, the offer has digests by which to tell replicas that differ: of a few
// samples of each untagged tensor, or with `check_replicas` of every byte. Throws UnsupportedError
// for a tensor that has no data.
std::pair<OfferedState, Offer> offer_state(LiveState described, const SaveOptions& options,
                                           int world_size);

}  // namespace torchcairn
