#include "run/persister.h"

#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "save/background.h"

namespace torchcairn {
namespace {

// So many copies may fail before the program has heard of the first and closed. A step that can
// never be copied must not hold up all others for good.
constexpr size_t kMostFailedCopies = Persister::kBacklog + 1;

// Takes each step out of `steps` when it is done with it.
void persist_steps(const DirectoryTier& main, const Nodes& nodes, std::deque<NodeStep>& steps,
                   const std::string& newest, GroupOperation operation) {
  std::shared_ptr<SaveTarget> pruning;
  for (; !steps.empty(); steps.pop_front()) {
    const NodeStep& step = steps.front();
    std::optional<SpreadCheckpoint> checkpoint;
    const auto is_sound = [&] { return checkpoint.emplace(nodes, step.name).is_sound(operation); };
    // A read that fails once looks like damage.
    const bool is_whole = is_sound() || (step.is_irreplaceable && is_sound());
    operation.from_first(is_whole ? Round::kMore : Round::kLast, [&] {
      main.guard().check_on_line({step.name, step.plan.position()});
      if (is_whole) return Value();
      const std::string loss = formatted("some file of {} is missing or damaged on every node",
                                         (nodes.directory / step.name).quoted());
      if (step.name == newest) throw CorruptionError(loss);
      log_warning(loss);
      return Value();
    });
    if (!is_whole) continue;
    std::shared_ptr<SaveTarget> target = main.target_for_copy(step.plan, step.name);
    pruning = checkpoint->copy_to(*target, operation) ? std::move(target) : nullptr;
  }
  if (pruning) pruning->follow_up(std::move(operation));
}

}  // namespace

// A failure that nobody collects fails the exit, as that of any background save does.
struct Persister::LostSave {
  LostSave() = default;
  ~LostSave() {
    if (!message.empty() && getpid() == process) log_lost_save(message);
  }
  LostSave(const LostSave&) = delete;
  LostSave& operator=(const LostSave&) = delete;

  std::string message;
  pid_t process = getpid();  // A forked child has lost nothing.
};

void Persister::reset(std::optional<Position> parent) {
  const std::scoped_lock lock(mutex_);
  arrived_ = parent;
  for (const NodeStep& step : std::exchange(*missed_, {})) node_folder_->release(step.name);
}

void Persister::start(std::vector<NodeStep> steps, const std::string& newest,
                      GroupOperation operation) {
  const NodeStep last = steps.back();
  const std::string what = last.plan.position().to_string();
  for (const NodeStep& step : steps) node_folder_->hold(step.name);
  operation.set_topic(formatted("copying of {} to {}", what, main_->directory().quoted()));
  const std::scoped_lock lock(mutex_);
  const auto lost = std::make_shared<LostSave>();
  const auto work = [lost, what, newest, main = main_, nodes = nodes_, node_folder = node_folder_,
                     missed = missed_, steps = std::move(steps),
                     earlier = jobs_.empty() ? nullptr : jobs_.back().task,
                     operation = std::make_shared<GroupOperation>(std::move(operation))] {
    const bool is_first_rank = operation->rank() == 0;
    std::optional<Failure> failure = Failure::of([&] {
      operation->all(Round::kMore, [&] {
        if (earlier) earlier->join();
      });
    });
    // Jobs end in order, even when a round has failed.
    if (earlier) earlier->join();
    std::deque<NodeStep> held = std::exchange(*missed, {});
    std::deque<NodeStep> left = held;
    std::erase_if(left, [&](const NodeStep& it) {
      return std::ranges::count(steps, it.name, &NodeStep::name) > 0;
    });
    for (std::deque<NodeStep>* list : {&held, &left})
      std::ranges::copy(steps, std::back_inserter(*list));
    if (!failure) {
      failure =
          Failure::of([&] { persist_steps(*main, nodes, left, newest, std::move(*operation)); });
    }
    for (NodeStep& step : left) {
      if (step.is_irreplaceable && ++step.failed_copies <= kMostFailedCopies)
        node_folder->hold(missed->emplace_back(step).name);
    }
    for (const NodeStep& step : held) node_folder->release(step.name);
    main->join();
    if (!failure) return;
    lost->message =
        formatted("{} did not reach {}: {}", what, main->directory().quoted(), failure->message());
    if (is_first_rank) log_warning(lost->message);
    throw_error(failure->kind, lost->message);
  };
  jobs_.push_back({last, lost, start_chore(work)});
}

std::optional<Position> Persister::furthest() const {
  const std::scoped_lock lock(mutex_);
  return jobs_.empty() ? arrived_ : jobs_.back().last.plan.position();
}

bool Persister::has(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return name == (jobs_.empty() ? arrived_name_ : jobs_.back().last.name);
}

bool Persister::has_persisted(const std::string& name) const {
  join();
  const std::scoped_lock lock(mutex_);
  const bool has_failed = !jobs_.empty() && !jobs_.back().lost->message.empty();
  return !has_failed && name == (jobs_.empty() ? arrived_name_ : jobs_.back().last.name);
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
    const Job& job = jobs_.front();
    std::optional<Failure> failure = Failure::of([&] { job.task->get(); });
    job.lost->message.clear();
    if (!failure) arrived_ = job.last.plan.position();
    if (!failure) arrived_name_ = job.last.name;
    if (!first) first = std::move(failure);
  }
  if (first) first->raise();
}

}  // namespace torchcairn
