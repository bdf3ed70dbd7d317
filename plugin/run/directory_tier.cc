#include "run/directory_tier.h"

#include "base/log.h"
#include "base/text.h"
#include "format/names.h"
#include "restore/native_source.h"
#include "run/series.h"
#include "save/single_file.h"
#include "storage/stale_caches.h"

namespace torchcairn {
namespace {

// A run's part in the save of one step: the guard's checks around the commit, then the pruning.
class StepCommit : public StepRecorder {
 public:
  struct Parts {
    std::shared_ptr<HistoryGuard> guard;
    std::shared_ptr<Pruner> pruner;
    std::shared_ptr<Anchors> anchors;
    bool reuses;
  };

  StepCommit(Parts parts, StepPlan plan, const std::string& name_on_nodes)
      : guard_(std::move(parts.guard)),
        pruner_(std::move(parts.pruner)),
        anchors_(std::move(parts.anchors)),
        reuses_(parts.reuses),
        plan_(std::move(plan)),
        id_on_nodes_(split(name_on_nodes, '.').back()) {}

  void before_beginning() override { pruner_->wait_if_near(plan_.position()); }

  DeltaPlan plan_delta(const DeltaSummary& offer) override {
    return anchors_->plan(offer, plan_.position());
  }

  std::string to_reuse() const override {
    std::string name;
    guard_->consult([&](const History& history) {
      for (const Step& step : history.entries()) {
        if (reuses_ && step.readable && step.counts() && !step.is_file &&
            !step.summary.needs_base() && step.position < plan_.position())
          name = step.name;
      }
    });
    return name;
  }

  // So a disk never has to hold more than retention asks for, and one more step.
  void before_writing(const std::string& save_id) override {
    if (plan_.is_urgent) return;
    pruner_->wait();
    if (!save_id.empty()) guard_->clear_leftovers(save_id);
  }

  std::optional<StepRecord> make_record(const std::string& save_id) override {
    if (id_on_nodes_.empty()) guard_->start_line(std::nullopt);
    if (!id_on_nodes_.empty() && !plan_.record.recovery) anchors_->note_copy(id_on_nodes_, save_id);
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
  std::shared_ptr<Anchors> anchors_;
  bool reuses_;
  StepPlan plan_;
  std::string id_on_nodes_;  // Empty unless the step comes from there.
  std::vector<Step> expired_;
};

// The step is safe by then, so a failure loses nothing.
void clear_up(const std::function<void()>& work) {
  if (const std::optional<Failure> failure = Failure::of(work))
    log_warning("old steps remain: " + failure->message());
}

// Of a step that a library has numbered, and prunes by its own rule.
class NumberedCommit final : public StepCommit {
 public:
  NumberedCommit(StepCommit commit, std::function<void()> prune)
      : StepCommit(std::move(commit)), prune_(std::move(prune)) {}

  bool after_commit() override {
    const bool has_more_to_do = StepCommit::after_commit();
    clear_up(prune_);
    return has_more_to_do;
  }

 private:
  std::function<void()> prune_;
};

// Of a step from the nodes that a library has named. The run's guard does not know such names.
class NamedCommit final : public StepRecorder {
 public:
  NamedCommit(Location run, std::vector<std::string> retired)
      : run_(std::move(run)), retired_(std::move(retired)) {}

  std::optional<StepRecord> make_record(const std::string& /*save_id*/) override { return {}; }
  bool after_commit() override {
    for (const std::string& name : retired_)
      clear_up([&] { remove_checkpoint(run_ / name, /*everything=*/true); });
    return false;
  }

 private:
  Location run_;
  std::vector<std::string> retired_;
};

}  // namespace

DirectoryTier::DirectoryTier(Location directory, const ManagerOptions& options, Naming naming)
    : directory_(std::move(directory)),
      naming_(std::move(naming)),
      guard_(std::make_shared<HistoryGuard>(directory_, options, naming_)),
      pruner_(std::make_shared<Pruner>(directory_, [guard = guard_] { guard->tidy_record(); })),
      anchors_(std::make_shared<Anchors>(directory_, guard_, options.keep_period)),
      reuses_(shares_files(directory_, options)) {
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

std::optional<ShownFiles> DirectoryTier::show(const Step& step, const FileRequest& request) const {
  const Location checkpoint = directory_ / step.name;
  if (step.standing == Standing::kForeign) return ShownFiles{checkpoint.path()};
  return show_library_files(checkpoint, request, operation("resume from"));
}

std::shared_ptr<SaveTarget> DirectoryTier::target_for(StepPlan plan) {
  return target_for_copy(std::move(plan), "");
}

// The copy gets an id of its own, or the clearing up after a second attempt would remove a first
// that had arrived after all.
std::shared_ptr<SaveTarget> DirectoryTier::target_for_copy(StepPlan plan,
                                                           const std::string& name_on_nodes) const {
  const std::string name = naming_.is_none() ? plan.record.name : naming_.name_of(plan.position());
  std::shared_ptr<StepRecorder> recorder;
  if (naming_.is_none()) {
    recorder = std::make_shared<NamedCommit>(directory_, plan.housekeeping.retired);
    if (plan.record.is_file) return std::make_shared<SingleFile>(directory_ / name, recorder);
  } else if (StepCommit commit({guard_, pruner_, anchors_, reuses_}, plan, name_on_nodes);
             naming_.is_own()) {
    recorder = std::make_shared<StepCommit>(std::move(commit));
  } else {
    const auto prune = [series = Series(directory_, naming_), guard = guard_, name,
                        rule = std::move(plan.housekeeping)] {
      series.prune(name, rule.keep, rule.spare);
      guard->tidy_record();
    };
    recorder = std::make_shared<NumberedCommit>(std::move(commit), prune);
  }
  return std::make_shared<SharedDirectory>(directory_ / name, options_, std::move(recorder),
                                           Stopwatch(), NodeLine::branch_of(name_on_nodes));
}

void DirectoryTier::add_metrics(StepPlan plan) {
  StepCommit commit({guard_, pruner_, anchors_, reuses_}, plan, "");
  GroupOperation amending = operation("adding of metrics to");
  const auto amend = [&] {
    guard_->add_metrics(plan.position(), plan.record.metrics);
    return commit.after_commit();
  };
  if (amending.from_first(Round::kLast, amend).as_bool()) commit.follow_up(std::move(amending));
}

}  // namespace torchcairn
