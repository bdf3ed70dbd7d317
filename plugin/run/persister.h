#pragma once

#include <deque>

#include "nodes/node_folder.h"
#include "nodes/spread_checkpoint.h"
#include "run/directory_tier.h"

namespace torchcairn {

// A step on the nodes, with what its copy in the main directory will record.
struct NodeStep {
  std::string name;
  StepPlan plan;
  // No later step can take the place of the best or the last finite one.
  bool is_irreplaceable = false;
  size_t failed_copies = 0;
};

// Copies steps from the nodes to the main directory in the background, one after the other, and
// prunes there. An irreplaceable step that fails to arrive stays on the nodes, and goes with the
// next. All ranks make the same calls, apart from the const ones. Thread-safe.
class Persister {
 public:
  // How many copies may be on their way before a save waits for the first.
  static constexpr size_t kBacklog = 2;

  Persister(std::shared_ptr<DirectoryTier> main, Nodes nodes,
            std::shared_ptr<NodeFolder> node_folder)
      : main_(std::move(main)), nodes_(std::move(nodes)), node_folder_(std::move(node_folder)) {}

  // After opening or restoring, with nothing on its way. `parent` is the main directory's step that
  // the state continues.
  void reset(std::optional<Position> parent);
  // One copy of all `steps`, in order. Those that are not the `newest` are left out if a part of
  // them is gone. `operation` has had a round already.
  void start(std::vector<NodeStep> steps, const std::string& newest, GroupOperation operation);

  // These two are of the steps that have arrived or have not been collected, and are the same on
  // all ranks.
  std::optional<Position> furthest() const;
  bool has(const std::string& name) const;
  // The same as has(), but it waits, and a copy that has failed does not count.
  bool has_persisted(const std::string& name) const;

  size_t uncollected() const;
  // How many of those have ended on this rank.
  size_t ended() const;
  void join() const;
  // Waits for the first `count`, and throws the first failure among them.
  void collect(size_t count);

 private:
  struct LostSave;
  struct Job {
    NodeStep last;
    std::shared_ptr<LostSave> lost;
    std::shared_ptr<Task> task;
  };

  std::shared_ptr<DirectoryTier> main_;
  Nodes nodes_;
  std::shared_ptr<NodeFolder> node_folder_;
  mutable std::mutex mutex_;
  std::deque<Job> jobs_;
  // Held on the node_folder. Only one job at a time touches them.
  std::shared_ptr<std::deque<NodeStep>> missed_ = std::make_shared<std::deque<NodeStep>>();
  std::optional<Position> arrived_;
  std::string arrived_name_;
};

}  // namespace torchcairn
