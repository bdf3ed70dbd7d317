#pragma once

#include "run/anchors.h"
#include "run/pruner.h"
#include "run/tier.h"

namespace torchcairn {

// Whether steps in `run` share files. On a disk they would share damage too, which two anchors must
// not.
inline bool shares_files(const Location& run, const ManagerOptions& options) {
  return options.reuse && (!options.deltas || run.is_on_object_store());
}

// A run's main directory, which all ranks see.
class DirectoryTier final : public Tier {
 public:
  DirectoryTier(Location directory, const ManagerOptions& options, Naming naming = {});

  const Location& directory() const { return directory_; }
  const Naming& naming() const { return naming_; }
  // Only on rank 0.
  HistoryGuard& guard() const { return *guard_; }
  GroupOperation operation(const std::string& topic) const;

  std::optional<Restored> restore(const Step& step,
                                  const std::function<const LiveState&()>& describe,
                                  const RestoreRequest& request) const override;
  std::optional<ShownFiles> show(const Step& step, const FileRequest& request) const override;
  std::shared_ptr<SaveTarget> target_for(StepPlan plan) override;
  // For the copy of a step on the nodes.
  std::shared_ptr<SaveTarget> target_for_copy(StepPlan plan,
                                              const std::string& name_on_nodes) const;
  void add_metrics(StepPlan plan) override;
  void join() const override { pruner_->wait(); }

 private:
  Location directory_;
  Naming naming_;
  SaveOptions options_;
  std::shared_ptr<HistoryGuard> guard_;
  std::shared_ptr<Pruner> pruner_;
  std::shared_ptr<Anchors> anchors_;
  bool reuses_;
};

}  // namespace torchcairn
