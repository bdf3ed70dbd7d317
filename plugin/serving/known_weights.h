// Spares a follower the reading of tensors that it has already.
#pragma once

#include "checkpoint/native_source.h"

namespace torchcairn {

// What a live tensor was last filled with.
struct KnownWeight {
  std::string digest;  // Of the saved tensor.
  std::shared_ptr<const Array> array;
  int64_t version = 0;      // Of the array, just after that.
  std::string step{};       // The identity of the last step that had this digest,
  TensorId tensor = kNoId;  // and which of its tensors it was.
};

// Those of one copy of a model, by key.
using KnownWeights = std::map<std::string, KnownWeight, std::less<>>;

// `source`, for a restore into `model`. It leaves a tensor as it is if `own` has it unchanged, and
// else copies it from `twin` if that does, or patches the one of `twin` if the step has a delta. It
// keeps `own` true, however the restore ends. All three must outlive the restore. `served` is the
// identity of the twin's step, or empty. Without `knows_buffers` it reads those every time, since
// batch norm in training mode changes its own without a new version.
std::shared_ptr<Source> with_known_weights(std::shared_ptr<NativeSource> source,
                                           const LiveState& model, KnownWeights& own,
                                           const KnownWeights& twin, const std::string& served,
                                           bool knows_buffers);

}  // namespace torchcairn
