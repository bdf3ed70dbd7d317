#include "run/pruner.h"

#include "base/log.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "format/exposure.h"
#include "format/receipts.h"
#include "format/removal.h"
#include "save/background.h"

namespace torchcairn {
namespace {

bool delete_step(const Location& path, const Summary& summary, size_t threads) {
  try {
    if (summary.exposes_files) withdraw_exposed(path, summary.save_id);
    return delete_save(path, summary.save_id, threads);
  } catch (const ConflictError&) {
    // The step may have been trimmed since it was last read.
    const Summary now = ManifestReader(path).summary();
    if (now.identity() != summary.identity() || now.save_id == summary.save_id) throw;
    return delete_step(path, now, threads);
  }
}

}  // namespace

bool Pruner::prune_one(const Step& step, size_t threads) {
  const Location path = directory_ / step.name;
  const Stopwatch stopwatch;
  try {
    if (step.standing == Standing::kUnfinished && has_manifest(path)) return true;
    if (!delete_step(path, step.summary, threads)) return true;
    log_info(formatted("pruned {}: {} in {}", path.path(), size_text(step.summary.tensor_bytes),
                       seconds_text(stopwatch.seconds())));
  } catch (const NotFoundError&) {
    return true;  // Another removal has been quicker.
  } catch (const StorageError& error) {
    log_warning(formatted("could not prune {}: {}", step.to_string(), error.message()));
    const std::scoped_lock lock(mutex_);
    unfinished_.emplace_back(step).standing = Standing::kUnfinished;
    return false;
  }
  return true;
}

void Pruner::prune(std::vector<Step> expired) {
  std::unique_lock lock(mutex_);
  for (Step& step : std::exchange(unfinished_, {})) {
    if (std::ranges::count(expired, step.name, &Step::name) == 0)
      expired.push_back(std::move(step));
  }
  lock.unlock();
  const size_t requests = directory_.requests_at_once();
  // A step goes before its base, so that a crash leaves none that cannot be read.
  const auto whole = std::ranges::stable_partition(
      expired, [](const Step& it) { return it.summary.needs_base(); });
  const std::span deltas(expired.begin(), whole.begin());
  std::ranges::reverse(deltas);
  std::atomic<bool> has_left_delta = false;  // Then the rest waits for the next pruning.
  for (const std::span<Step> steps : {deltas, std::span(whole)}) {
    parallel_for(steps.size(), requests, [&](size_t i, size_t) {
      const bool is_begun = steps[i].standing == Standing::kUnfinished;
      if (has_left_delta && !is_begun) return;
      if (!prune_one(steps[i], std::max<size_t>(requests / steps.size(), 1)) && !is_begun &&
          steps[i].summary.needs_base())
        has_left_delta = true;
    });
  }
  afterwards_();
}

void Pruner::start(GroupOperation operation, std::vector<Step> expired) {
  const std::scoped_lock lock(mutex_);
  if (!task_ || task_->wait_for(0)) furthest_.reset();
  for (const Step& step : expired) furthest_ = std::max(furthest_, {step.position});
  for (const Step& step : unfinished_) furthest_ = std::max(furthest_, {step.position});
  operation.set_topic("pruning of " + directory_.quoted());
  task_ = start_chore([self = shared_from_this(), earlier = task_, expired = std::move(expired),
                       operation = std::make_shared<GroupOperation>(std::move(operation))] {
    const std::optional<Failure> failure = Failure::of([&] {
      operation->all(Round::kLast, [&] {
        if (earlier) earlier->join();
        if (operation->rank() == 0) self->prune(expired);
      });
    });
    if (failure) log_warning("old steps may remain: " + failure->message());
  });
}

bool Pruner::has_unfinished() const {
  const std::scoped_lock lock(mutex_);
  return !unfinished_.empty();
}

void Pruner::wait() const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Task> task = task_;
  lock.unlock();
  if (task) task->join();
}

void Pruner::wait_if_near(const Position& position) const {
  std::unique_lock lock(mutex_);
  const bool is_near = furthest_ >= position;
  lock.unlock();
  if (is_near) wait();
}

}  // namespace torchcairn
