#include "manager/termination.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>

#include "base/process_local.h"

namespace torchcairn {
namespace {

struct Watchers {
  std::mutex mutex;
  int count = 0;
};

std::atomic<uint32_t> signals_seen = 0;
std::atomic<pid_t> watching_process = 0;
struct sigaction previous_action;

void on_signal(int number) {
  if (getpid() == watching_process) {
    ++signals_seen;
    return;
  }
  sigaction(number, &previous_action, nullptr);
  raise(number);
}

}  // namespace

TerminationWatch::TerminationWatch() : signals_before_(signals_seen) {
  auto& watchers = process_local<Watchers>();
  const std::scoped_lock lock(watchers.mutex);
  if (watchers.count++ > 0) return;
  watching_process = getpid();
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  struct sigaction replaced{};
  sigaction(SIGTERM, &action, &replaced);
  if (replaced.sa_handler != on_signal) previous_action = replaced;
}

TerminationWatch::~TerminationWatch() {
  auto& watchers = process_local<Watchers>();
  const std::scoped_lock lock(watchers.mutex);
  if (watchers.count == 0) return;  // In a forked child.
  if (--watchers.count == 0) sigaction(SIGTERM, &previous_action, nullptr);
}

bool TerminationWatch::fired() const { return signals_seen != signals_before_; }

}  // namespace torchcairn
