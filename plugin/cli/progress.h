#pragma once

#include "base/progress_meter.h"

namespace torchcairn::cli {

// A bar on standard error, if that is a terminal, which is erased at the end. Thread-safe.
class ProgressBar {
 public:
  // The bar shows the label alone until the work says how much there is.
  explicit ProgressBar(std::string label);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  // Options that move this bar, and must not outlive it.
  IoOptions follow(IoOptions options);

 private:
  void draw();

  std::string label_;
  bool visible_;
  ProgressMeter meter_;
  std::mutex mutex_;
  std::optional<Stopwatch> since_drawn_;
};

}  // namespace torchcairn::cli
