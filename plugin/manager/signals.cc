#include "manager/signals.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <utility>

#include "base/log.h"
#include "base/process_local.h"
#include "base/text.h"

namespace torchcairn {
namespace {

// What the handler needs. A forked child inherits it.
struct Caught {
  std::atomic<uint32_t> count;
  std::atomic<pid_t> watching_process;
  struct sigaction replaced{};
};
std::array<Caught, NSIG> caught;

struct Watches {
  std::mutex mutex;
  std::array<int, NSIG> by_signal{};
};

void pass_on(const struct sigaction& action, int number, siginfo_t* info, void* context) {
  if (action.sa_handler == SIG_DFL) {
    sigaction(number, &action, nullptr);
    raise(number);
  } else if (action.sa_handler == SIG_IGN) {
    return;
  } else if ((action.sa_flags & SA_SIGINFO) != 0) {
    action.sa_sigaction(number, info, context);
  } else {
    action.sa_handler(number);
  }
}

void on_signal(int number, siginfo_t* info, void* context) {
  const int error = errno;
  const pid_t watcher = caught[number].watching_process;
  const pid_t sender = info->si_pid;
  if (getpid() == watcher) {
    ++caught[number].count;
  } else if (sender == watcher || sender == getppid() || sender == getpid() ||
             kill(watcher, 0) != 0) {
    pass_on(caught[number].replaced, number, info, context);
  }
  errno = error;
}

bool is_caught(int number) {
  struct sigaction current{};
  sigaction(number, nullptr, &current);
  return current.sa_sigaction == on_signal;
}

void catch_for(pid_t watching_process, int number) {
  caught[number].watching_process = watching_process;
  if (is_caught(number)) return;
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  sigaction(number, nullptr, &caught[number].replaced);
  sigaction(number, &action, nullptr);
}

}  // namespace

SignalWatch::SignalWatch(std::vector<int> signals)
    : signals_(std::move(signals)), count_before_(count()) {
  auto& watches = process_local<Watches>();
  const std::scoped_lock lock(watches.mutex);
  for (const int number : signals_) {
    ++watches.by_signal[number];
    catch_for(getpid(), number);
  }
}

SignalWatch::~SignalWatch() {
  auto& watches = process_local<Watches>();
  const std::scoped_lock lock(watches.mutex);
  for (const int number : signals_) {
    int& left = watches.by_signal[number];  // None in a forked child.
    if (left == 1 && is_caught(number)) sigaction(number, &caught[number].replaced, nullptr);
    if (left > 0) --left;
  }
}

uint64_t SignalWatch::count() const {
  uint64_t total = 0;
  for (const int number : signals_) total += caught[number].count;
  return total;
}

bool SignalWatch::fired() {
  const auto lost = std::ranges::find_if_not(signals_, is_caught);
  if (lost != signals_.end() && !std::exchange(has_warned_, true)) {
    log_warning(
        formatted("another handler has taken over signal {}, so the manager will not save on it. "
                  "Open the manager after that handler is set",
                  *lost));
  }
  return count() != count_before_;
}

bool is_watchable(int signal) {
  constexpr std::array kOthers = {SIGKILL, SIGSTOP, SIGSEGV, SIGBUS, SIGFPE,
                                  SIGILL,  SIGABRT, SIGCHLD, SIGSYS, SIGTRAP};
  struct sigaction current{};
  return sigaction(signal, nullptr, &current) == 0 && std::ranges::count(kOthers, signal) == 0;
}

void outlive_signals(const std::vector<int>& signals, int watching_process) {
  for (const int number : signals) catch_for(watching_process, number);
}

}  // namespace torchcairn
