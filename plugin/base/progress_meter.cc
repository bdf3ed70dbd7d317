#include "base/progress_meter.h"

#include "base/text.h"

namespace torchcairn {

IoOptions ProgressMeter::follow(IoOptions options, const std::function<void()>& on_change) {
  options.expect = [this, on_change](uint64_t total) {
    {
      const std::scoped_lock lock(mutex_);
      stopwatch_ = {};
      total_ = total;
      done_ = 0;
    }
    on_change();
  };
  options.progress = [this, on_change](uint64_t bytes) {
    {
      const std::scoped_lock lock(mutex_);
      if (done_ == total_) return;  // Reads are widened to whole chunks, so they add up to more.
      done_ = std::min(done_ + bytes, total_);
    }
    on_change();
  };
  return options;
}

std::string ProgressMeter::to_string() const {
  constexpr size_t kBarWidth = 20;
  const std::scoped_lock lock(mutex_);
  if (total_ == 0) return "";
  const double fraction = static_cast<double>(done_) / static_cast<double>(total_);
  const auto filled = static_cast<size_t>(fraction * kBarWidth);
  std::string line = formatted("[{:-<{}}] {}% of {}", std::string(filled, '#'), kBarWidth,
                               static_cast<int>(fraction * 100), size_text(total_));
  if (const double seconds = stopwatch_.seconds(); seconds >= 1 && done_ > 0) {
    line += formatted(", {}/s, {} s left", size_text(static_cast<uint64_t>(done_ / seconds)),
                      static_cast<int64_t>(seconds / fraction - seconds));
  }
  return line;
}

bool ProgressMeter::is_full() const {
  const std::scoped_lock lock(mutex_);
  return done_ == total_;
}

}  // namespace torchcairn
