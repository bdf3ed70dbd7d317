#include "cli/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>

#include "base/text.h"
#include "cli/terminal.h"

namespace torchcairn::cli {
namespace {

constexpr double kSecondsBetweenDraws = 0.1;

size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string label)
    : label_(std::move(label)), visible_(has_status_line()) {
  if (visible_) draw();
}

ProgressBar::~ProgressBar() {
  if (visible_) std::fwrite(kEraseLine.data(), 1, kEraseLine.size(), stderr);
}

IoOptions ProgressBar::follow(IoOptions options) {
  return visible_ ? meter_.follow(std::move(options), [this] { draw(); }) : options;
}

void ProgressBar::draw() {
  const std::scoped_lock lock(mutex_);
  if (since_drawn_ && since_drawn_->seconds() < kSecondsBetweenDraws && !meter_.is_full()) return;
  std::string line = label_;
  if (const std::string bar = meter_.to_string(); !bar.empty()) {
    line += " " + bar;
    since_drawn_.emplace();
  }
  // A line that wraps could not be erased.
  std::fputs(formatted("{}{}", kEraseLine, shortened(line, terminal_width() - 1)).c_str(), stderr);
}

}  // namespace torchcairn::cli
