#include "group/store_thread.h"

#include <deque>

#include "base/stopwatch.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A healthy store answers within this many seconds.
constexpr double kPrompt = 1;

}  // namespace

struct StoreThread::Queue {
  // An empty job ends the thread.
  void push(Job job) {
    const std::scoped_lock lock(mutex);
    jobs.push_back(std::move(job));
    filled.notify_one();
  }

  // Nothing if no job comes in time.
  std::optional<Job> pop_within(double seconds) {
    std::unique_lock lock(mutex);
    const std::chrono::duration<double> time(seconds);
    if (seconds <= 0 || !filled.wait_for(lock, time, [&] { return !jobs.empty(); }))
      return std::nullopt;
    Job job = std::move(jobs.front());
    jobs.pop_front();
    return job;
  }

  std::mutex mutex;
  std::condition_variable filled;
  std::deque<Job> jobs;
};

StoreThread::StoreThread(std::shared_ptr<Group> group, Job repeated, double interval)
    : queue_(std::make_shared<Queue>()) {
  task_ = Task::start(
      [queue = queue_, group = std::move(group), repeated = std::move(repeated), interval] {
        for (Stopwatch since_repeat;;) {
          const std::optional<Job> job = queue->pop_within(interval - since_repeat.seconds());
          if (job && !*job) return;
          try {
            (job ? *job : repeated)(*group);
          } catch (const std::exception&) {  // NOLINT(*-empty-catch): the next call() will tell.
          }
          if (!job) since_repeat = {};
        }
      });
}

StoreThread::~StoreThread() {
  post(nullptr);
  if (!walked_away_) task_->wait_for(kPrompt);
}

void StoreThread::post(Job job) {
  // A forked child has no such thread, and may have inherited its lock.
  if (!task_->wait_for(0)) queue_->push(std::move(job));
}

void StoreThread::await(double patience,
                        const std::function<bool(std::chrono::milliseconds)>& done_within) {
  if (walked_away_) std::rethrow_exception(walked_away_);
  try {
    for (WaitingTime waited; !done_within(std::chrono::milliseconds(50));) {
      if (task_->wait_for(0)) throw std::runtime_error("this process was forked from the rank");
      if (waited.seconds() < kPrompt) continue;
      throw_if_cancelled();
      if (waited.seconds() >= patience)
        throw std::runtime_error(formatted("it has not answered for {} s", patience));
    }
  } catch (...) {
    walked_away_ = std::current_exception();
    throw;
  }
}

}  // namespace torchcairn
