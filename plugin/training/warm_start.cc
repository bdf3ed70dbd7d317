#include "training/warm_start.h"

#include "base/dtype.h"
#include "base/log.h"
#include "base/text.h"
#include "graph/partial_weights.h"
#include "graph/saved_view.h"
#include "restore/load.h"

namespace torchcairn {
namespace {

// A new head may be skipped, but not what the model has failed to understand.
void check_understood(Source& source, const KeyChoice& keys, const Status& status) {
  source.check_readable(keys.selection());
  std::vector<std::string> skipped = status.unused;
  skipped.insert(skipped.end(), status.mismatched.begin(), status.mismatched.end());
  if (skipped.empty()) return;
  const Selection rest({}, skipped);
  const SavedView view(source.graph(), keys.selection(), Renames(keys.rename));
  std::map<std::string, DType> dtypes;
  std::map<TensorId, bool> is_taken;
  for (EntryId id = 0; id < view.entries().size(); ++id) {
    const TensorId tensor = view.vertex(id).tensor;
    if (tensor == kNoId || view.selected(id) == Selected::kNo) continue;
    dtypes[view.name(id)] = view.graph().tensors[tensor].dtype;
    is_taken[tensor] |= rest.takes_leaf(view.name(id));
  }
  for (const auto& [codes, scales] : scaled_codes_among(dtypes)) {
    if (rest.takes_leaf(scales)) continue;
    throw MismatchError(formatted(
        "{} is quantized: {} means nothing without its scales {}, which the model has no place "
        "for. Quantize the model in the same way, or dequantize the weights with their own library",
        quote(source.path()), key_text(codes), key_text(scales)));
  }
  const auto is_expert = [](const std::string& key) {
    return key.find("expert") != std::string::npos;
  };
  const auto expert = std::ranges::find_if(skipped, is_expert);
  if (expert != skipped.end() && (std::ranges::any_of(status.missing, is_expert) ||
                                  std::ranges::any_of(status.mismatched, is_expert))) {
    throw MismatchError(formatted(
        "the model has its experts under other names or in other shapes than {} has them, such as "
        "{}. Rename them, or exclude them to start with new ones",
        quote(source.path()), key_text(*expert)));
  }
  uint64_t all_bytes = 0;
  uint64_t skipped_bytes = 0;
  for (const auto& [tensor, taken] : is_taken) {
    const uint64_t bytes = view.graph().tensors[tensor].stored_bytes();
    all_bytes += bytes;
    skipped_bytes += taken ? 0 : bytes;
  }
  // A large embedding can outweigh all the layers that have stayed as they were made.
  const auto skipped_count = std::ranges::count(is_taken | std::views::values, false);
  const bool lacks_most =
      2 * skipped_count > std::ssize(is_taken) && status.missing.size() > status.restored.size();
  if (2 * skipped_bytes <= all_bytes && !lacks_most) return;
  throw MismatchError(
      formatted("the model has no place for {} of the {} of weights in {}:\n{}\n"
                "Rename what has another name, and exclude what you mean to leave behind",
                size_text(skipped_bytes), size_text(all_bytes), quote(source.path()),
                mismatch_table(status)));
}

}  // namespace

Restored warm_start(const SourceOpener& open, const std::function<const LiveState&()>& describe,
                    RestoreRequest& request) {
  RestoreOptions& options = request.options;
  options.strict = false;
  request.casts_floats = true;
  request.check = check_understood;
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
    const Value& value = graph.vertices[entry.vertex].value;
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
