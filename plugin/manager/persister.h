#pragma once

#include <deque>

#include "manager/branch.h"
#include "manager/history_guard.h"
#include "manager/pruner.h"
#include "nodes/shelf.h"
#include "nodes/spread_checkpoint.h"

namespace torchcairn {

// What the two tiers of one manager share with its work in the background.
struct Tiers {
  Location main;
  ManagerOptions options;
  std::shared_ptr<HistoryGuard> guard;
  std::shared_ptr<Pruner> pruner;
  Nodes nodes;
  std::unique_ptr<Shelf> shelf;
  Branch branch;
};

struct NodeStep {
  ResumePoint point;
  StepRecord record;
};

// Copies steps from the nodes to the main directory in the background, one after the other, and
// prunes there. All ranks make the same calls, apart from the const ones. Thread-safe.
class Persister {
 public:
  // How many steps may be on their way before a save waits for the first.
  static constexpr size_t kBacklog = 2;

  explicit Persister(std::shared_ptr<Tiers> tiers) : tiers_(std::move(tiers)) {}

  // After opening or restoring, with nothing on its way. `parent` is the main directory's step that
  // the state continues.
  void reset(std::optional<Position> parent);
  // `operation` has had a round already.
  void start(NodeStep step, GroupOperation operation);

  // The furthest step that has arrived or has not been collected. The same on all ranks.
  std::optional<Position> furthest() const;
  size_t uncollected() const;
  // How many of those have ended on this rank.
  size_t ended() const;
  void join() const;
  // Waits for the first `count`, and throws the first failure among them.
  void collect(size_t count);

 private:
  struct Unheard;
  struct Job {
    Position position;
    std::shared_ptr<Unheard> unheard;
    std::shared_ptr<Task> task;
  };
  // Jobs use it in turn.
  using Parent = std::shared_ptr<std::optional<Position>>;

  std::shared_ptr<Tiers> tiers_;
  mutable std::mutex mutex_;
  std::deque<Job> jobs_;
  std::optional<Position> arrived_;
  Parent parent_;
};

}  // namespace torchcairn
