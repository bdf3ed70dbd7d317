#include "training/signals.h"

#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <utility>

#include "base/process_local.h"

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
  std::array<uint32_t, NSIG> handed_on{};  // Counts, like those of `caught`.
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
  struct sigaction replaced{};
  sigaction(number, &action, &replaced);
  if (replaced.sa_sigaction != on_signal) caught[number].replaced = replaced;
}

void catch_all_again() {
  auto& watches = process_local<Watches>();
  const std::scoped_lock lock(watches.mutex);
  for (int number = 1; number < NSIG; ++number) {
    if (watches.by_signal[number] > 0) catch_for(getpid(), number);
  }
}

}  // namespace

SignalWatch::SignalWatch(const std::vector<int>& signals) {
  auto& watches = process_local<Watches>();
  const std::scoped_lock lock(watches.mutex);
  for (const int number : signals) {
    if (!counts_before_.try_emplace(number, caught[number].count).second) continue;
    if (++watches.by_signal[number] == 1) watches.handed_on[number] = caught[number].count;
    catch_for(getpid(), number);
  }
  // Nothing tells of a new handler, and the next save may be an epoch away.
  keeping_ = Task::start([] {
    for (constexpr double kPause = 0.05;; sleep_unless_cancelled(kPause)) catch_all_again();
  });
}

SignalWatch::~SignalWatch() {
  keeping_->cancel();
  auto& watches = process_local<Watches>();
  const std::scoped_lock lock(watches.mutex);
  for (const auto& [number, count] : counts_before_) {
    int& left = watches.by_signal[number];  // None in a forked child.
    if (left == 1 && is_caught(number)) sigaction(number, &caught[number].replaced, nullptr);
    if (left > 0) --left;
  }
}

int SignalWatch::fired() {
  catch_all_again();
  for (const auto& [number, count] : counts_before_) {
    if (caught[number].count != count) return number;
  }
  return 0;
}

void run_displaced_handlers(const std::vector<int>& signals) {
  auto& watches = process_local<Watches>();
  for (const int number : signals) {
    std::unique_lock lock(watches.mutex);
    const uint32_t count = caught[number].count;
    if (std::exchange(watches.handed_on[number], count) == count) continue;
    const struct sigaction own = caught[number].replaced;
    if (own.sa_handler == SIG_DFL || own.sa_handler == SIG_IGN) continue;
    lock.unlock();
    siginfo_t info{};
    info.si_signo = number;
    info.si_pid = getpid();
    ucontext_t context;
    getcontext(&context);
    pass_on(own, number, &info, &context);
    lock.lock();
    watches.handed_on[number] = caught[number].count;  // That handler may have called ours.
  }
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
