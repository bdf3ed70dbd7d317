#pragma once

#include "graph/tensor_finder.h"
#include "interop/open.h"
#include "private/classes.h"

namespace torchcairn::ops {

// The checkpoint at an address, which each call opens anew until it is pinned. For one task at a
// time.
struct PathSource : torch::CustomClassHolder {
  // `wanted` is as for find_checkpoint().
  PathSource(std::string path, std::string step, Strings wanted, Maybe<int64_t> ranks)
      : address{std::move(path), std::move(step)}, wanted(std::move(wanted)), opening{ranks} {}

  std::shared_ptr<Source> open(Use use = Use::kLooking) const;
  // The opener must not outlive this object.
  SourceOpener opener(Use use = Use::kLooking) const {
    return [=, this] { return open(use); };
  }

  Address address;
  Strings wanted;
  OpenOptions opening;
  Value cutouts;  // As for assembled_source(), if any.
  std::shared_ptr<Source> pinned;
  TensorFinder tensors;  // Of the pinned one.
};

}  // namespace torchcairn::ops
