#pragma once

#include <mutex>

#include "base/stopwatch.h"
#include "torchcairn/options.h"

namespace torchcairn::cli {

// A bar on standard error, if that is a terminal, which is erased at the end. Thread-safe.
class ProgressBar {
 public:
  // With a `total` of zero it shows the label alone.
  ProgressBar(std::string label, uint64_t total);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void restart(uint64_t total);

  // Options that move this bar, and must not outlive it.
  IoOptions follow(IoOptions options);

 private:
  void advance(uint64_t bytes);
  void draw() const;

  std::string label_;
  uint64_t total_;
  bool visible_;
  Stopwatch stopwatch_;
  std::mutex mutex_;
  uint64_t done_ = 0;
  double drawn_at_ = 0;
};

}  // namespace torchcairn::cli
