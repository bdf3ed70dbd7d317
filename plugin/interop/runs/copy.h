// Copies runs and checkpoints between any two stores.
#pragma once

#include "torchcairn/options.h"

namespace torchcairn {

struct CopyOptions {
  // "latest", "best" or numbers. None stands for all that the directory holds.
  std::vector<std::string> steps{};
  IoOptions io{};
};

struct CopyReport {
  // Paths in the destination.
  std::vector<std::string> copied{};
  std::vector<std::string> present{};      // The checkpoints that it had already.
  std::vector<std::string> other_files{};  // Copied too, though no checksum covers them.
  uint64_t bytes = 0;                      // Of all that it lacked.
};

// Each checkpoint appears atomically, the latest first. It removes nothing, and replaces only what
// the source has replaced. A damaged checkpoint is a CorruptionError once all others are there.
CopyReport copy_checkpoints(const std::string& source, const std::string& destination,
                            const CopyOptions& options);

}  // namespace torchcairn
