#pragma once

#include <mutex>

#include "base/stopwatch.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Counts the bytes that a call has read or written, for somebody else to draw. Thread-safe.
class ProgressMeter {
 public:
  // Options that move this meter, and must not outlive it. `on_change` runs after each move.
  IoOptions follow(IoOptions options, const std::function<void()>& on_change = [] {});

  // Such as "[#####-----] 50% of 1.2 GB, 300 MB/s, 2 s left". Empty while the total is unknown.
  std::string to_string() const;
  bool is_full() const;

 private:
  mutable std::mutex mutex_;
  Stopwatch stopwatch_;
  uint64_t total_ = 0;
  uint64_t done_ = 0;
};

}  // namespace torchcairn
