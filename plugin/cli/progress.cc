#include "cli/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/text.h"
#include "cli/terminal.h"

namespace torchcairn::cli {
namespace {

constexpr double kSecondsBetweenDraws = 0.1;
constexpr size_t kBarWidth = 20;

size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string label, uint64_t total)
    : label_(std::move(label)), total_(total), visible_(has_status_line()) {
  if (visible_) draw();
}

ProgressBar::~ProgressBar() {
  if (visible_) std::fwrite(kEraseLine.data(), 1, kEraseLine.size(), stderr);
}

void ProgressBar::restart(uint64_t total) {
  const std::scoped_lock lock(mutex_);
  total_ = total;
  done_ = 0;
  if (visible_) draw();
}

IoOptions ProgressBar::follow(IoOptions options) {
  if (visible_) options.progress = [this](uint64_t bytes) { advance(bytes); };
  return options;
}

void ProgressBar::advance(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (done_ == total_) return;  // Reads are widened to whole chunks, so they can add up to more.
  done_ = std::min(done_ + bytes, total_);
  if (done_ < total_ && stopwatch_.seconds() < drawn_at_ + kSecondsBetweenDraws) return;
  drawn_at_ = stopwatch_.seconds();
  draw();
}

void ProgressBar::draw() const {
  std::string line = label_;
  if (total_ > 0) {
    const double fraction = static_cast<double>(done_) / static_cast<double>(total_);
    const auto filled = static_cast<size_t>(fraction * kBarWidth);
    line += formatted(" [{:-<{}}] {}% of {}", std::string(filled, '#'), kBarWidth,
                      static_cast<int>(fraction * 100), size_text(total_));
    if (drawn_at_ >= 1 && done_ > 0) {
      line += formatted(", {}/s, {} s left", size_text(static_cast<uint64_t>(done_ / drawn_at_)),
                        static_cast<int64_t>(drawn_at_ / fraction - drawn_at_));
    }
  }
  // A line that wraps could not be erased.
  std::fputs(formatted("{}{}", kEraseLine, shortened(line, terminal_width() - 1)).c_str(), stderr);
}

}  // namespace torchcairn::cli
