#pragma once

#include "interop/open.h"
#include "private/classes.h"

namespace torchcairn::ops {

// The checkpoint at a path, which each call opens anew.
struct PathSource : torch::CustomClassHolder {
  explicit PathSource(std::string path) : path(std::move(path)) {}

  SourceOpener opener() const {
    return unpickled ? [source = unpickled] { return source; } : opener_for(path);
  }
  // Takes a manager's directory for its latest step.
  SourceOpener latest_opener() const { return unpickled ? opener() : latest_opener_for(path); }

  std::string path;
  std::shared_ptr<Source> unpickled;  // If Python has had to open it.
};

}  // namespace torchcairn::ops
