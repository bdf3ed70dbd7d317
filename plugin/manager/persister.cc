#include "manager/persister.h"

#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/background.h"
#include "manager/step_commit.h"

namespace torchcairn {
namespace {

// The copy gets an id of its own, or the clearing up after a second attempt would remove a first
// that had arrived after all.
void persist_step(Tiers& tiers, const NodeStep& step, const std::optional<Position>& parent,
                  GroupOperation operation) {
  operation.from_first(Round::kMore, [&] { return tiers.branch.check_current(), Value(); });
  SharedDirectory target(
      tiers.main / step.point.position.directory_name(), tiers.options.save,
      std::make_shared<StepCommit>(tiers.guard, tiers.pruner, step.record, parent, true), {},
      branch_of(step.point.node_save));
  SpreadCheckpoint(tiers.nodes, step.point.node_name()).copy_to(target, std::move(operation));
}

}  // namespace

// A failure that nobody collects fails the exit, as that of any background save does.
struct Persister::Unheard {
  Unheard() = default;
  ~Unheard() {
    if (!message.empty() && getpid() == process) log_lost_save(message);
  }
  Unheard(const Unheard&) = delete;
  Unheard& operator=(const Unheard&) = delete;

  std::string message;
  pid_t process = getpid();  // A forked child has lost nothing.
};

void Persister::reset(std::optional<Position> parent) {
  const std::scoped_lock lock(mutex_);
  arrived_ = parent;
  parent_ = std::make_shared<std::optional<Position>>(parent);
}

void Persister::start(NodeStep step, GroupOperation operation) {
  const Position position = step.point.position;
  tiers_->shelf->hold(step.point.node_name());
  operation.set_topic(
      formatted("copying of {} to {}", position.to_string(), tiers_->main.quoted()));
  const std::scoped_lock lock(mutex_);
  const auto unheard = std::make_shared<Unheard>();
  const auto work = [unheard, tiers = tiers_, step = std::move(step), parent = parent_,
                     earlier = jobs_.empty() ? nullptr : jobs_.back().task,
                     operation = std::make_shared<GroupOperation>(std::move(operation))] {
    const bool is_first_rank = operation->rank() == 0;
    const std::optional<Failure> failure = Failure::of([&] {
      operation->all(Round::kMore, [&] {
        if (earlier) earlier->join();
        tiers->pruner->wait_if_near(step.point.position);
      });
      persist_step(*tiers, step, *parent, std::move(*operation));
      *parent = step.point.position;
    });
    // Jobs end in order, even when a round has failed.
    if (earlier) earlier->join();
    tiers->shelf->release(step.point.node_name());
    tiers->pruner->wait();
    if (!failure) return;
    const std::string& message = unheard->message =
        formatted("{} did not reach {}: {}", step.point.position.to_string(), tiers->main.quoted(),
                  failure->message);
    if (is_first_rank) log_warning(message);
    throw_error(failure->kind, message);
  };
  jobs_.push_back({position, unheard, start_chore(work)});
}

std::optional<Position> Persister::furthest() const {
  const std::scoped_lock lock(mutex_);
  return jobs_.empty() ? arrived_ : jobs_.back().position;
}

size_t Persister::uncollected() const {
  const std::scoped_lock lock(mutex_);
  return jobs_.size();
}

size_t Persister::ended() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count_if(jobs_, [](const Job& job) { return job.task->wait_for(0); });
}

void Persister::join() const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Task> last = jobs_.empty() ? nullptr : jobs_.back().task;
  lock.unlock();
  if (last) last->join();
}

void Persister::collect(size_t count) {
  std::unique_lock lock(mutex_);
  count = std::min(count, jobs_.size());
  if (count == 0) return;
  const std::shared_ptr<Task> last = jobs_[count - 1].task;
  lock.unlock();
  last->join();
  lock.lock();
  std::optional<Failure> first;
  for (; count > 0; --count, jobs_.pop_front()) {
    std::optional<Failure> failure = Failure::of([&] { jobs_.front().task->get(); });
    jobs_.front().unheard->message.clear();
    if (!failure) arrived_ = jobs_.front().position;
    if (!first) first = std::move(failure);
  }
  if (first) first->raise();
}

}  // namespace torchcairn
