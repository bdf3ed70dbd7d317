#pragma once

#include "restore/source.h"
#include "torchcairn/follow_options.h"

namespace torchcairn {

struct ServedStep::Contents {
  // The run may prune the step while it serves, so this reads as many assets as fit into `room`.
  Contents(Source& source, int64_t step, std::string path, size_t room);

  Asset asset(const std::string& name) const;

  int64_t step;
  std::string path;
  Summary summary;
  Metrics metrics;
  std::map<std::string, uint64_t> sizes;
  std::map<std::string, Asset> assets;
};

}  // namespace torchcairn
