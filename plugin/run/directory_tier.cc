#include "run/directory_tier.h"

#include "base/text.h"
#include "checkpoint/native_source.h"
#include "format/names.h"
#include "storage/stale_caches.h"

namespace torchcairn {
namespace {

// A run's part in the save of one step: the guard's checks around the commit, then the pruning.
class StepCommit final : public StepRecorder {
 public:
  StepCommit(std::shared_ptr<HistoryGuard> guard, std::shared_ptr<Pruner> pruner, StepPlan plan,
             bool is_from_nodes)
      : guard_(std::move(guard)),
        pruner_(std::move(pruner)),
        plan_(std::move(plan)),
        is_from_nodes_(is_from_nodes) {}

  void before_beginning() override { pruner_->wait_if_near(plan_.position()); }

  // So a disk never has to hold more than retention asks for, and one more step.
  void before_writing(const std::string& save_id) override {
    if (plan_.is_urgent) return;
    pruner_->wait();
    if (!save_id.empty()) guard_->clear_leftovers(save_id);
  }

  std::optional<StepRecord> make_record(const std::string& save_id) override {
    if (!is_from_nodes_) guard_->start_line(std::nullopt);
    return guard_->complete(plan_.record, save_id);
  }

  void check_replaceable(const std::string& save_id) override {
    guard_->check_known(plan_.position(), save_id);
  }

  bool after_commit() override {
    expired_ = guard_->expired_after(plan_.position(), plan_.prunes);
    return !expired_.empty() || pruner_->has_unfinished();
  }

  void follow_up(GroupOperation operation) override {
    pruner_->start(std::move(operation), std::move(expired_));
  }

 private:
  std::shared_ptr<HistoryGuard> guard_;
  std::shared_ptr<Pruner> pruner_;
  StepPlan plan_;
  bool is_from_nodes_;
  std::vector<Step> expired_;
};

}  // namespace

DirectoryTier::DirectoryTier(Location directory, const ManagerOptions& options)
    : directory_(std::move(directory)),
      guard_(std::make_shared<HistoryGuard>(directory_, options)),
      pruner_(std::make_shared<Pruner>(directory_, [guard = guard_] { guard->tidy_record(); })) {
  options_.group = options.save.group;
  options_.timeout = options.save.timeout;
  options_.take_over = options.save.take_over;
}

GroupOperation DirectoryTier::operation(const std::string& topic) const {
  return {options_.group, formatted("{} {}", topic, directory_.quoted()), options_.timeout};
}

std::optional<Restored> DirectoryTier::restore(const Step& step,
                                               const std::function<const LiveState&()>& describe,
                                               const RestoreRequest& request) const {
  const Location checkpoint = directory_ / step.name;
  const auto open = [&] {
    if (options_.group && options_.group->rank() > 0) await_visible(checkpoint / kManifestName);
    return std::make_shared<NativeSource>(checkpoint);
  };
  try {
    return restore_state(open, describe, request);
  } catch (const NotFoundError&) {
    if (standing_of(checkpoint, "") == Standing::kCommitted) throw;
    throw ReplacedError(checkpoint.quoted() +
                        " was pruned just before it could be read. Try again");
  }
}

std::shared_ptr<SaveTarget> DirectoryTier::target_for(StepPlan plan) {
  return target_for_copy(std::move(plan), "");
}

// The copy gets an id of its own, or the clearing up after a second attempt would remove a first
// that had arrived after all.
std::shared_ptr<SaveTarget> DirectoryTier::target_for_copy(StepPlan plan,
                                                           const std::string& name_on_nodes) const {
  const Location path = directory_ / plan.position().directory_name();
  return std::make_shared<SharedDirectory>(
      path, options_,
      std::make_shared<StepCommit>(guard_, pruner_, std::move(plan), !name_on_nodes.empty()),
      Stopwatch(), NodeLine::branch_of(name_on_nodes));
}

void DirectoryTier::add_metrics(StepPlan plan) {
  StepCommit commit(guard_, pruner_, plan, /*is_from_nodes=*/false);
  GroupOperation amending = operation("adding of metrics to");
  const auto amend = [&] {
    guard_->add_metrics(plan.position(), plan.record.metrics);
    return commit.after_commit();
  };
  if (amending.from_first(Round::kLast, amend).as_bool()) commit.follow_up(std::move(amending));
}

}  // namespace torchcairn
