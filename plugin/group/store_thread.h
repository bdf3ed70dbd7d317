#pragma once

#include <future>
#include <utility>

#include "base/parallel.h"
#include "torchcairn/group.h"

namespace torchcairn {

// Makes the calls to a group, in order, on a thread of its own. A store whose host is frozen never
// answers, and its client cannot be interrupted, so the caller must be able to walk away. For that
// reason a job owns all that it uses.
//
// For one thread at a time.
class StoreThread {
 public:
  using Job = std::function<void(Group&)>;

  // `repeated` runs every `interval` seconds, between the other jobs.
  StoreThread(std::shared_ptr<Group> group, Job repeated, double interval);
  // Gives the jobs that are left a moment to finish.
  ~StoreThread();
  StoreThread(const StoreThread&) = delete;
  StoreThread& operator=(const StoreThread&) = delete;

  // Returns or throws what `job` does. Walks away with std::runtime_error after `patience` seconds,
  // or with CancelledError; from then on, every call throws at once. A store that answers promptly
  // is never left, so a cancelled task can still tell the other ranks.
  template <typename Work, typename Result = std::invoke_result_t<Work, Group&>>
  Result call(double patience, Work job) {
    auto task = std::make_shared<std::packaged_task<Result(Group&)>>(std::move(job));
    std::future<Result> result = task->get_future();
    const auto end = std::make_shared<std::promise<void>>();
    const std::future<void> ended = end->get_future();
    // The thread lets go first, so that an exception is freed by the one that has read it.
    post([task = std::move(task), end](Group& group) mutable {
      (*std::exchange(task, nullptr))(group);
      end->set_value();
    });
    await(patience, [&](auto time) { return ended.wait_for(time) == std::future_status::ready; });
    return result.get();
  }

  // For tidying up: nobody waits for the job, or hears of its failure.
  void post(Job job);

 private:
  struct Queue;

  void await(double patience, const std::function<bool(std::chrono::milliseconds)>& done_within);

  std::shared_ptr<Queue> queue_;
  std::shared_ptr<Task> task_;
  std::exception_ptr walked_away_;
};

}  // namespace torchcairn
