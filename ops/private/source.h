#pragma once

#include <unordered_map>

#include "interop/open.h"
#include "private/classes.h"
#include "storage/local_copy.h"

namespace torchcairn::ops {

// The checkpoint at an address, which each call opens anew until it is pinned. For one task at a
// time.
struct PathSource : torch::CustomClassHolder {
  // `wanted` is as for find_checkpoint().
  PathSource(std::string path, std::string step, Strings wanted)
      : address{std::move(path), std::move(step)}, wanted(std::move(wanted)) {}

  std::shared_ptr<Source> open() const;
  // It must not outlive this.
  SourceOpener opener() const {
    return [this] { return open(); };
  }

  Address address;
  Strings wanted;
  OpenedInPython in_python;
  std::map<std::string, std::shared_ptr<LocalCopy>> copies;  // Of the files at URLs that it maps.
  std::shared_ptr<Source> pinned;
  std::unordered_map<std::string, TensorId> tensors;  // Of the pinned one, by key.
  bool has_all_tensors = false;
};

}  // namespace torchcairn::ops
