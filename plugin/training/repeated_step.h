// What a manager minds when a step that it has is saved again.
#pragma once

#include "restore/restore.h"
#include "run/naming.h"
#include "save/save_request.h"
#include "training/state_watch.h"

namespace torchcairn {

// Which step the live state is of, as far as the manager has been told. Saving a step again puts
// the live state in its place, so nothing else may stand there.
class StateOrigin {
 public:
  void note_step(const Position& position);
  void note_restore(const Position& position, const Restored& restored,
                    const RestoreRequest& request);

  // Throws InvalidArgumentError unless the state is that step's, and has all that it held.
  void check_is(const Position& position) const;

 private:
  std::optional<Position> position_;
  std::string shortfall_;  // Of the restore, such as "without 'optimizer'".
};

// Throws InvalidArgumentError for the key of a weight that has changed since `position` was saved
// or restored. Nothing says whether the saved weights or the live ones are to be kept.
void refuse_changed_weight(const Position& position, const std::optional<std::string>& key);

// After testing the best weights, a program may pass the result with the last step. That would put
// those weights in the last step's place, so this throws InvalidArgumentError. `record` is of the
// step that the rollback to `restored` has left, and `metric` is the run's.
void check_has_trained(const StepRecord& record, const Position& restored,
                       const std::string& metric, StateWatch& watch);

// The metadata and the assets that a step has been stored with.
class StoredExtras {
 public:
  explicit StoredExtras(const Location& step);

  // Adds what the request does not give anew.
  void add_to(SaveRequest& request) &&;

 private:
  Value metadata_;
  std::map<std::string, Asset> assets_;
};

}  // namespace torchcairn
