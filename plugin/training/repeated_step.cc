#include "training/repeated_step.h"

#include "base/text.h"
#include "graph/keys.h"
#include "torchcairn/errors.h"

namespace torchcairn {

void refuse_changed_weight(const Position& position, const std::optional<std::string>& key) {
  if (!key) return;
  throw InvalidArgumentError(
      formatted("{} has been saved already, and {} has changed since. Save under a later step, or "
                "leave out force to keep the step as it is",
                position.to_string(), key_text(*key)));
}

// A single step that is replayed may skip its update.
void check_has_trained(const StepRecord& record, bool is_forced, const Position& restored,
                       const std::string& metric, StateWatch& watch) {
  const bool has_usual_metrics =
      record.metrics.empty() || metric.empty() || record.metrics.contains(metric);
  const bool may_be_replay = record.step == restored.step + 1 && has_usual_metrics && !is_forced;
  if (may_be_replay || !watch.is_untrained()) return;
  throw InvalidArgumentError(formatted(
      "saving {0} would replace it with the weights of {1}, which have not been trained since the "
      "restore. To add metrics or assets to {1}, pass that step",
      Position{record.step, record.recovery}.to_string(), restored.to_string()));
}

}  // namespace torchcairn
