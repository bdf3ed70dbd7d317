#include "interop/runs/twins.h"

#include <algorithm>

#include "base/text.h"
#include "format/assets.h"
#include "format/commit.h"
#include "format/exposure.h"
#include "format/names.h"
#include "format/save_audience.h"
#include "interop/runs/mirror.h"
#include "interop/runs/other_files.h"
#include "save/added_extras.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using Twin = Twins::Twin;

bool has_asset(const Twin& twin, const AssetFile& asset) {
  return std::ranges::any_of(twin.table.assets, [&](const AssetFile& it) {
    return it.name == asset.name && it.hash == asset.hash;
  });
}

Metrics metrics_of(const Twin& twin) { return twin.summary.record.value_or(StepRecord()).metrics; }

void carry_extras(const Twin& source, const Twin& target) {
  const Value& own = source.summary.metadata;
  const Value& other = target.summary.metadata;
  SaveOptions extras{.metadata = is_copy_from(target.summary, source.place)
                                     ? joined_metadata(other, own)
                                     : joined_metadata(own, other)};
  const Location folder = source.place / assets_name(source.summary.save_id);
  for (const AssetFile& asset : source.table.assets) {
    if (has_asset(target, asset)) continue;
    stream_asset_file(folder, asset, [](std::string_view) {});  // Damage must get no new checksum.
    extras.assets[asset.name] = {.path = (folder / asset.name).path(), .is_json = asset.is_json};
  }
  if (!extras.assets.empty() || joined_metadata(other, extras.metadata) != other)
    add_extras(target.place, target.summary.save_id, extras);
}

void carry_metrics(const Twin& source, const Twin& target) {
  if (!source.summary.record || !target.summary.record) return;
  const Metrics other = metrics_of(target);
  StepRecord record = *source.summary.record;
  Metrics lesser = other;
  if (!is_copy_from(target.summary, source.place)) std::swap(record.metrics, lesser);
  record.metrics.merge(lesser);
  if (Value::dict({record.metrics.begin(), record.metrics.end()}) ==
      Value::dict({other.begin(), other.end()}))
    return;
  amend_manifest(target.place, target.summary.save_id,
                 [&](Manifest& manifest) { manifest.summary.record = record; });
}

}  // namespace

void Twins::carry_additions() const {
  // A copy may have stopped just after its commit.
  if (target.summary.exposes_files) expose(target.place);
  carry_edits(source.place, target.place, target.table);
  Twin narrowed = target;
  narrowed.place = limited_to(target.place, checkpoint_audience(source.place));
  carry_metrics(source, narrowed);
  carry_extras(source, narrowed);
}

void Twins::check_target_is_replaceable() const {
  const Value& metadata = source.summary.metadata;
  const Metrics metrics = metrics_of(source);
  const auto is_kept = [&](const AssetFile& it) { return has_asset(source, it); };
  const auto is_known = [&](const auto& it) { return metrics.contains(it.first); };
  if (std::ranges::all_of(target.table.assets, is_kept) &&
      std::ranges::all_of(metrics_of(target), is_known) &&
      joined_metadata(metadata, joined_metadata(target.summary.metadata, metadata)) == metadata)
    return;
  throw AlreadyExistsError(formatted(
      "{} has to be copied anew, but has metrics, metadata or assets that {} lacks. Move it away",
      target.place.quoted(), source.place.quoted()));
}

}  // namespace torchcairn
