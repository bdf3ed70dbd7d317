#include "base/log.h"

#include <cstdio>
#include <mutex>

#include "base/process_local.h"
#include "base/text.h"

namespace torchcairn {
namespace {

struct LogLock : std::mutex {};

// Unlike the lock, the callback carries over to a forked child.
LogCallback& current_callback() {
  static auto* callback = new LogCallback();
  return *callback;
}

void log(LogLevel level, const std::string& line) noexcept {
  try {
    const std::scoped_lock lock(process_local<LogLock>());
    const std::string text = printable(line, Newlines::kKeep);
    if (current_callback()) {
      current_callback()(level, text);
    } else if (level == LogLevel::kWarning) {
      std::fprintf(stderr, "torchcairn: %s\n", text.c_str());
    }
  } catch (...) {
    std::fputs("torchcairn: the log callback threw an exception\n", stderr);
  }
}

}  // namespace

void set_log_callback(LogCallback callback) {
  const std::scoped_lock lock(process_local<LogLock>());
  current_callback() = std::move(callback);
}

void log_info(const std::string& line) noexcept { log(LogLevel::kInfo, line); }
void log_warning(const std::string& line) noexcept { log(LogLevel::kWarning, line); }

}  // namespace torchcairn
