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

// What both are to have.
struct Agreed {
  Value metadata;
  Metrics metrics;

  Agreed(const Twin& source, const Twin& target) {
    const bool is_original = is_copy_from(target.summary, source.place);
    const Twin& original = is_original ? source : target;
    const Twin& copy = is_original ? target : source;
    metadata = joined_metadata(copy.summary.metadata, original.summary.metadata);
    metrics = metrics_of(original);
    metrics.merge(metrics_of(copy));
  }

  // The order of a dict's keys makes no difference.
  bool is_metadata_of(const Twin& twin) const {
    return joined_metadata(twin.summary.metadata, metadata) == twin.summary.metadata;
  }
  // A NaN equals itself as a Value.
  bool are_metrics_of(const Twin& twin) const {
    const Metrics own = metrics_of(twin);
    return Value::dict({metrics.begin(), metrics.end()}) == Value::dict({own.begin(), own.end()});
  }
};

void carry_extras(const Twin& source, const Twin& target, const Agreed& agreed) {
  SaveOptions extras{.metadata = agreed.metadata};
  const Location folder = source.place / assets_name(source.summary.save_id);
  for (const AssetFile& asset : source.table.assets) {
    if (has_asset(target, asset)) continue;
    check_asset_file(folder, asset);  // Damage must get no new checksum.
    extras.assets[asset.name] = {.path = (folder / asset.name).path(), .is_json = asset.is_json};
  }
  if (!extras.assets.empty() || !agreed.is_metadata_of(target))
    add_extras(target.place, target.summary.save_id, extras);
}

void carry_metrics(const Twin& source, const Twin& target, const Agreed& agreed) {
  if (!source.summary.record || !target.summary.record || agreed.are_metrics_of(target)) return;
  StepRecord record = *source.summary.record;
  record.metrics = agreed.metrics;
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
  const Agreed agreed(source, target);
  carry_metrics(source, narrowed, agreed);
  carry_extras(source, narrowed, agreed);
}

void Twins::check_target_is_replaceable() const {
  const Agreed agreed(source, target);
  const auto is_kept = [&](const AssetFile& it) { return has_asset(source, it); };
  if (std::ranges::all_of(target.table.assets, is_kept) && agreed.are_metrics_of(source) &&
      agreed.is_metadata_of(source))
    return;
  throw AlreadyExistsError(formatted(
      "{} has to be copied anew, but has metrics, metadata or assets that {} lacks. Move it away",
      target.place.quoted(), source.place.quoted()));
}

}  // namespace torchcairn
