// What a manager minds when a step that it has is saved again.
#pragma once

#include "run/naming.h"
#include "save/save_request.h"
#include "training/state_watch.h"

namespace torchcairn {

// Throws InvalidArgumentError if the weights have changed since `position` was saved or restored.
// Nothing says whether the saved ones or the live ones are to be kept.
void check_weights_are_as_saved(const Position& position, StateWatch& watch);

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
