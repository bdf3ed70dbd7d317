// Spares a follower the reading of tensors that it has already.
#pragma once

#include "serving/host_copy.h"

namespace torchcairn {

// What a live tensor was last filled with.
struct KnownWeight {
  std::string digest;  // Of the saved tensor.
  std::shared_ptr<const Array> array;
  int64_t version = 0;      // Of the array, just after that.
  std::string step{};       // The identity of the last step that had this digest,
  TensorId tensor = kNoId;  // and which of its tensors it was.
};

// The weights of one copy of a model, by key.
using KnownWeights = std::map<std::string, KnownWeight, std::less<>>;

// What a follower has that may spare it some reading.
struct Knowledge {
  KnownWeights& own;         // Of the copy that is to be filled.
  const KnownWeights& twin;  // Of the one that serves,
  std::string served;        // and the identity of its step, or nothing.
  HostCopy& shards;
};

// `source`, for a restore into `model`. It leaves a whole tensor as it is if `own` has it
// unchanged, and else copies it from `twin` if that does, or patches the one of `twin` if the step
// has a delta. Once a run has deltas, shards come through `shards`. It keeps `own` true, however
// the restore ends. Without `knows_buffers` it reads those every time, since batch norm in training
// mode changes its own without a new version.
std::shared_ptr<Source> with_known_weights(std::shared_ptr<NativeSource> source,
                                           const LiveState& model, Knowledge knowledge,
                                           bool knows_buffers);

}  // namespace torchcairn
