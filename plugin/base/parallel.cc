#include "base/parallel.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <system_error>
#include <thread>
#include <vector>

#include "base/stopwatch.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

thread_local const std::atomic<bool>* cancel_flag = nullptr;
thread_local CallerId working_for = 0;

// Callers share these by their remainder, so that nothing has to be freed when a thread ends.
std::atomic<uint64_t>& progress_counter(CallerId caller) {
  static std::array<std::atomic<uint64_t>, 1024> counters;
  return counters[caller % counters.size()];
}

}  // namespace

CallerId current_caller() {
  static std::atomic<CallerId> last = 0;
  if (working_for == 0) working_for = ++last;
  return working_for;
}

void note_progress() { progress_counter(current_caller()).fetch_add(1, std::memory_order_relaxed); }

uint64_t progress_of(CallerId caller) {
  return progress_counter(caller).load(std::memory_order_relaxed);
}

size_t available_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1U, std::thread::hardware_concurrency());
}

void throw_if_cancelled() {
  if (cancel_flag != nullptr && *cancel_flag) throw CancelledError("interrupted");
}

void sleep_unless_cancelled(double seconds) {
  constexpr double kTurn = 0.05;
  for (const Stopwatch slept; slept.seconds() < seconds; throw_if_cancelled()) {
    std::this_thread::sleep_for(
        std::chrono::duration<double>(std::min(seconds - slept.seconds(), kTurn)));
  }
}

void parallel_for(size_t jobs, size_t threads, const std::function<void(size_t, size_t)>& work) {
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  const auto run = [&, flag = cancel_flag, caller = current_caller()](size_t worker) {
    cancel_flag = flag;
    working_for = caller;
    try {
      for (size_t job = next++; job < jobs; job = next++) {
        throw_if_cancelled();
        work(job, worker);
        note_progress();
      }
    } catch (...) {
      next = jobs;
      const std::scoped_lock lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (size_t worker = 1; worker < std::min(threads, jobs); ++worker) {
      try {
        helpers.emplace_back(run, worker);
      } catch (const std::system_error&) {
        break;  // Out of threads: those that exist do all the work.
      }
    }
    run(0);
  }
  if (failure) std::rethrow_exception(failure);
}

Task::Task() : process_(getpid()) {}

std::shared_ptr<Task> Task::start(std::function<void()> work) {
  auto task = std::make_shared<Task>();
  std::thread([task, work = std::move(work), caller = current_caller()]() mutable {
    cancel_flag = &task->cancelled_;
    working_for = caller;
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    work = nullptr;
    const std::scoped_lock lock(task->mutex_);
    task->failure_ = std::move(failure);
    task->done_ = true;
    task->ended_.notify_all();
  }).detach();
  // The failure goes with the last handle, and not with the thread, which may outlive its readers.
  return {task.get(), [task](Task*) {
            if (getpid() != task->process_) return;
            const std::scoped_lock lock(task->mutex_);
            task->failure_ = nullptr;
          }};
}

bool Task::wait_for(double seconds) const {
  if (getpid() != process_) return true;
  std::unique_lock lock(mutex_);
  return ended_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return done_; });
}

void Task::join() const {
  while (!wait_for(0.05)) throw_if_cancelled();
}

void Task::get() const {
  join();
  if (getpid() == process_ && failure_) std::rethrow_exception(failure_);
}

}  // namespace torchcairn
