// Which steps of a run count, and which of them are healthy. None of this writes anything.
#pragma once

#include "run/run_record.h"

namespace torchcairn {

// Sets `superseded`. The record decides. Until it is first written, the manifests of earlier
// releases do, and a record of release 0.2.0 that they have overtaken is emptied.
void mark_superseded(const Location& run, RunRecord& record, std::span<Step> steps);
// Whether a manifest of an earlier release speaks of rollbacks, which only a record overrules.
bool has_released_rollbacks(std::span<const Step> steps);

// The line on the nodes, unless the run is a copy and the line is its original's.
std::optional<NodeLine> own_node_line(const Location& run, const RunRecord& record);

// Tells diverged steps from others, in the order of the run. What was not finite from the start,
// such as a mask, is in every step.
class DivergenceCheck {
 public:
  bool has_diverged(const Summary& next);

 private:
  std::optional<uint64_t> fewest_;
};

// Sets `diverged`, for steps in the order of the run.
void mark_diverged(std::span<Step> steps);
// Of the steps that count, other than recovery points. Null if there is none.
const Step* last_finite_step(std::span<const Step> steps);

}  // namespace torchcairn
