#pragma once

#include "checkpoint/source.h"

namespace torchcairn {

// Opens the checkpoint at `path`. If there is none, the error says what is there instead.
std::shared_ptr<Source> open_source(const std::string& path);

inline SourceOpener opener_for(std::string path) {
  return [path = std::move(path)] { return open_source(path); };
}

}  // namespace torchcairn
