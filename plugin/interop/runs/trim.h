// Takes keys out of committed steps, for good.
#pragma once

#include "graph/choice.h"
#include "torchcairn/options.h"

namespace torchcairn {

struct TrimOptions {
  KeyChoice keys{};  // Only what it excludes.
  // "latest", "best" or numbers. None stands for all that the run would not resume from.
  std::vector<std::string> steps{};
  bool dry_run = false;
  IoOptions io{};
};

// `path` is a run, or one checkpoint. Each step changes atomically, also while the run goes on.
// Returns the bytes of tensors that each has lost, by its path.
std::vector<std::pair<std::string, uint64_t>> trim(const std::string& path,
                                                   const TrimOptions& options);

}  // namespace torchcairn
