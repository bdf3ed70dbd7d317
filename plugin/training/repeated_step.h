// What a manager minds when a step that it has is passed to it again.
#pragma once

#include "format/summary.h"
#include "run/naming.h"
#include "training/state_watch.h"

namespace torchcairn {

// Throws InvalidArgumentError for the key of a weight that has changed since `position` was saved
// or restored. Nothing says whether the saved weights or the live ones are to be kept.
void refuse_changed_weight(const Position& position, const std::optional<std::string>& key);

// After testing the best weights, a program may pass the last step again, with the result. That
// would put those weights in the last step's place, so this throws InvalidArgumentError. `record`
// is of the step that the rollback to `restored` has left, and `metric` is the run's.
void check_has_trained(const StepRecord& record, bool is_forced, const Position& restored,
                       const std::string& metric, StateWatch& watch);

}  // namespace torchcairn
