#include "manager/pruner.h"

#include "base/log.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "checkpoint/background.h"
#include "format/commit.h"
#include "format/exposure.h"

namespace torchcairn {
namespace {

void prune_one(const Location& directory, const HistoryEntry& entry, size_t threads) {
  const Location step = directory / entry.position.directory_name();
  const Stopwatch stopwatch;
  try {
    if (entry.summary.exposes_files) withdraw_exposed(step, entry.summary.save_id);
    if (!delete_save(step, entry.summary.save_id, threads)) return;
    log_info(formatted("pruned {}: {} in {}", step.path(), size_text(entry.summary.tensor_bytes),
                       seconds_text(stopwatch.seconds())));
  } catch (const StorageError& error) {
    log_warning(formatted("could not prune {}: {}", entry.position.to_string(), error.message()));
  }
}

void prune(const Location& directory, const std::vector<HistoryEntry>& expired) {
  const size_t requests = directory.requests_at_once();
  parallel_for(expired.size(), requests, [&](size_t i, size_t) {
    prune_one(directory, expired[i], std::max<size_t>(requests / expired.size(), 1));
  });
}

}  // namespace

void Pruner::start(GroupOperation operation, std::vector<HistoryEntry> expired) {
  const std::scoped_lock lock(mutex_);
  if (!task_ || task_->wait_for(0)) furthest_.reset();
  for (const HistoryEntry& entry : expired) furthest_ = std::max(furthest_, {entry.position});
  operation.set_topic("pruning of " + directory_.quoted());
  task_ = start_chore([operation = std::make_shared<GroupOperation>(std::move(operation)),
                       earlier = task_, directory = directory_, expired = std::move(expired)] {
    const std::optional<Failure> failure = Failure::of([&] {
      operation->all(Round::kLast, [&] {
        if (earlier) earlier->join();
        prune(directory, expired);
      });
    });
    if (failure) log_warning("old steps may remain: " + failure->message);
  });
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
