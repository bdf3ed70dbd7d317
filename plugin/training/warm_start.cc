#include "training/warm_start.h"

#include "base/log.h"
#include "checkpoint/load.h"

namespace torchcairn {

Restored warm_start(const SourceOpener& open, const std::function<const LiveState&()>& describe,
                    RestoreRequest request) {
  RestoreOptions& options = request.options;
  options.strict = false;
  // The key is chosen inside the restore, so that a failure reaches the other ranks.
  const auto open_and_choose = [&] {
    std::shared_ptr<Source> source = open();
    choose_weights(*source, describe(), request);
    return source;
  };
  Restored restored = restore_state(open_and_choose, describe, request);
  const Status& status = restored.status;
  // Under a group, a rank may hold nothing but new layers.
  if (!options.group) status.assert_nontrivial_match();
  if (!status.is_complete())
    log_warning("the warm start skipped some keys:\n" + status.to_string());
  return restored;
}

RunProgress read_progress(Source& source) {
  RunProgress progress;
  if (const std::optional<StepRecord>& record = source.summary().record) {
    progress = {record->step, std::nullopt, record->best_metric};
  }
  const Graph& graph = source.graph();
  for (const KeyEntry& entry : walk_keys(graph)) {
    const Value& value = graph.nodes[entry.node].value;
    const bool is_integer = value.kind() == Value::Kind::kInt;
    if (!is_integer && value.kind() != Value::Kind::kDouble) continue;
    if (!progress.epoch && is_integer && entry.key == "epoch") progress.epoch = value.as_int();
    if (!progress.best_metric && entry.key == "best_metric")
      progress.best_metric = value.as_double();
    if (!progress.learning_rate &&
        (entry.key == "lr" || entry.key.ends_with("param_groups.0.lr"))) {
      progress.learning_rate = value.as_double();
    }
  }
  return progress;
}

}  // namespace torchcairn
