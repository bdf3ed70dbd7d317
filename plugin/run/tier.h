#pragma once

#include "restore/library_files.h"
#include "restore/restore.h"
#include "run/step.h"
#include "save/save_target.h"

namespace torchcairn {

// What a library wants gone from the main directory once a step is there.
struct Housekeeping {
  std::optional<int64_t> keep{};  // As for Series::prune(), like the next.
  std::vector<std::string> spare{};
  std::vector<std::string> retired{};  // Names to remove.
};

struct StepPlan {
  StepRecord record{};
  bool prunes = true;
  bool is_urgent = false;  // The save answers a signal, and waits for no clearing up.
  bool is_best = false;    // Among those of keep_best. Only rank 0 knows.
  Housekeeping housekeeping{};

  Position position() const { return {record.step, record.recovery}; }
};

// A place that holds a run's steps. All ranks make the same calls in the same order, apart from
// join(), and none while a save is in flight.
class Tier {
 public:
  virtual ~Tier() = default;

  // Nothing, and no live state has changed, if a part of the step is gone. It changes no step.
  virtual std::optional<Restored> restore(const Step& step,
                                          const std::function<const LiveState&()>& describe,
                                          const RestoreRequest& request) const = 0;

  // The same for the files that a library reads.
  virtual std::optional<ShownFiles> show(const Step& step, const FileRequest& request) const = 0;

  // Before a save: throws what has failed since the last, and waits if too much is under way.
  virtual void make_room(const Position& /*position*/) {}
  // Whether that would wait, on this rank.
  virtual bool is_busy(const Position& /*position*/) const { return false; }
  virtual std::shared_ptr<SaveTarget> target_for(StepPlan plan) = 0;
  // For the step that was last saved or restored. Only rank 0's plan has the metrics.
  virtual void add_metrics(StepPlan plan) = 0;

  // Both wait for the work that follows saves, and the second throws its failure, once.
  virtual void join() const = 0;
  virtual void wait() { join(); }

  // Whether this manager has saved a step that the main directory lacks, after wait().
  virtual bool is_ahead() const { return false; }
  // Brings that step there, and waits.
  virtual void persist_newest() {}
  // When the job ends, with nothing ahead.
  virtual void mark_closed() {}
};

}  // namespace torchcairn
