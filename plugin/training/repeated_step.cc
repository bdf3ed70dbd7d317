#include "training/repeated_step.h"

#include "base/language.h"
#include "base/text.h"
#include "graph/keys.h"
#include "restore/native_source.h"

namespace torchcairn {
namespace {

// Two dicts are joined. Otherwise the later value counts, if there is one.
Value updated(const Value& earlier, const Value& later) {
  if (!earlier.is_dict() || !later.is_dict()) return later.is_none() ? earlier : later;
  Value::List entries = earlier.as_list();
  for (size_t i = 0; i < later.as_list().size(); i += 2) {
    size_t place = 0;
    while (place < entries.size() && entries[place] != later.as_list()[i]) place += 2;
    entries.resize(std::max(entries.size(), place + 2));
    std::copy_n(&later.as_list()[i], 2, &entries[place]);
  }
  return Value::list(std::move(entries)).with_type(later.type());
}

std::string shortfall_of(const Restored& restored, const RestoreRequest& request) {
  if (!request.options.strict) return "with " + flag_text("strict", false);
  if (request.options.cast && !restored.status.cast.empty())
    return "with another dtype for " + key_text(restored.status.cast[0]);
  KeyChoice keys = restored.keys.value_or(request.keys());
  keys.rename.clear();
  if (keys.empty()) return "";
  const Graph& saved = restored.source->graph();
  const Selection taken = keys.resolved(saved).selection();
  for (const KeyEntry& entry : walk_keys(saved)) {
    if (taken.of(entry.key) == Selected::kNo) return "without " + key_text(entry.key);
  }
  return "";
}

}  // namespace

void StateOrigin::note_step(const Position& position) {
  position_ = position;
  shortfall_.clear();
}

void StateOrigin::note_restore(const Position& position, const Restored& restored,
                               const RestoreRequest& request) {
  position_ = position;
  shortfall_ = shortfall_of(restored, request);
}

void StateOrigin::check_is(const Position& position) const {
  if (position_ == position && shortfall_.empty()) return;
  throw InvalidArgumentError(formatted(
      "adding assets or metadata to {} saves it anew, but {}. Save under a later step, or first "
      "restore all of that one",
      position.to_string(),
      position_ == position
          ? "it was restored " + shortfall_
          : "the state has gone on to " + position_.value_or(position).to_string()));
}

void refuse_changed_weight(const Position& position, const std::optional<std::string>& key) {
  if (!key) return;
  throw InvalidArgumentError(
      formatted("{} has been saved already, and {} has changed since. Save under a later step, or "
                "leave out force to keep the step as it is",
                position.to_string(), key_text(*key)));
}

// A single step that is replayed may skip its update.
void check_has_trained(const StepRecord& record, const Position& restored,
                       const std::string& metric, StateWatch& watch) {
  const bool may_be_replay =
      record.step == restored.step + 1 && (metric.empty() || record.metrics.contains(metric));
  if (record.metrics.empty() || may_be_replay || !watch.is_untrained()) return;
  throw InvalidArgumentError(formatted(
      "saving {0} would replace it with the weights of {1}, which have not been trained since the "
      "restore. To add metrics to {1}, pass that step",
      Position{record.step, record.recovery}.to_string(), restored.to_string()));
}

StoredExtras::StoredExtras(const Location& step) {
  NativeSource source(step);
  metadata_ = source.summary().metadata;
  for (const AssetFile& asset : source.assets()) {
    source.stream_asset(asset, [](std::string_view) {});  // Damage must not get a new checksum.
    // A copy of the file is as private as the file.
    assets_[asset.name] = {.path = source.asset_file(asset).path(), .is_json = asset.is_json};
  }
}

void StoredExtras::add_to(SaveRequest& request) && {
  request.options.metadata = updated(metadata_, request.options.metadata);
  // A directory that is given anew replaces all the files that it had.
  for (const auto& given : request.options.assets) {
    std::erase_if(assets_, [&](const auto& it) {
      return (it.first + "/").starts_with(given.first + "/") ||
             given.first.starts_with(it.first + "/");
    });
  }
  request.kept_assets = std::move(assets_);
}

}  // namespace torchcairn
