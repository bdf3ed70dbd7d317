#include "run/anchors.h"

#include <ranges>

#include "base/limits.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/deltas.h"
#include "format/names.h"
#include "run/bases.h"
#include "save/earlier_files.h"

namespace torchcairn {
namespace {

constexpr size_t kMostDeltasInRow = 32;

}  // namespace

DeltaPlan Anchors::plan(DeltaSummary offer, const Position& position) {
  if (offer.base_id == last_copy_.first) offer.base_id = last_copy_.second;
  std::vector<Step> chain;
  bool has_other_anchor = false;  // For when the chain's own is damaged.
  guard_->consult([&](const History& history) {
    const std::vector<Step>& steps = history.entries();
    const auto base =
        std::ranges::find(steps, offer.base_id, [](const Step& it) { return it.summary.save_id; });
    if (base == steps.end() || !base->counts() || base->position >= position) return;
    for (const Step* step : Bases(steps).chain_of(*base)) chain.push_back(*step);
    has_other_anchor = std::ranges::any_of(steps, [&](const Step& it) {
      return it.counts() && !it.position.recovery && !it.summary.needs_base() &&
             it.name != chain.back().name;
    });
  });
  if (chain.empty()) return {};
  offer.base_name = chain[0].name;
  const bool is_kept_for_good = keep_period_ && position.step % *keep_period_ == 0;
  // Also before an anchor, after which retention lets an older one go.
  try {
    if (chain.back().summary.needs_base())
      throw CorruptionError(chain.back().to_string() + " has lost its base");
    check_listings(chain);
    if (!run_.is_on_object_store()) check_some_bytes(chain);
    offer.is_needed = has_other_anchor && !is_kept_for_good && has_room(chain, offer);
  } catch (const CancelledError&) {
    throw;
  } catch (const CheckpointError& error) {
    guard_->distrust(chain.back());
    log_warning(formatted("{} is stored whole, because {}", position.to_string(), error.message()));
  }
  return {offer};
}

// A reader has to read each step's manifest too.
bool Anchors::has_room(const std::vector<Step>& chain, const DeltaSummary& offer) const {
  const auto anchor = seen_.find(chain.back().summary.save_id);
  uint64_t bytes =
      offer.delta_bytes + chain.size() * (anchor != seen_.end() ? anchor->second.manifest_size : 0);
  for (const Step& step : chain)
    bytes += step.summary.needs_base() ? step.summary.delta.value().delta_bytes : 0;
  return chain.size() <= kMostDeltasInRow && is_small_beside(bytes, offer.whole_bytes);
}

void Anchors::check_listings(const std::vector<Step>& chain) {
  std::vector<Seen> now(chain.size());
  parallel_for(chain.size(), run_.requests_at_once(), [&](size_t i, size_t) {
    const Location step = run_ / chain[i].name;
    std::vector<FileInfo> entries = step.list();
    std::ranges::sort(entries, {}, &FileInfo::name);
    Seen& seen = now[i];
    for (const FileInfo& entry : entries) {
      seen.listing += formatted("{} {} {}/", entry.name, entry.size, entry.modified);
      if (entry.name == kManifestName) seen.manifest_size = entry.size;
    }
    if (const auto known = seen_.find(chain[i].summary.save_id);
        known != seen_.end() && known->second.listing == seen.listing) {
      seen.files = known->second.files;
      return;
    }
    ManifestReader manifest(step);
    if (manifest.summary().save_id != chain[i].summary.save_id)
      throw CorruptionError(step.quoted() + " has been replaced");
    manifest.verify_sections();
    seen.files = manifest.table().files;
    check_untouched(step, entries, seen.files);
  });
  seen_.clear();
  for (size_t i = 0; i < chain.size(); ++i) seen_[chain[i].summary.save_id] = std::move(now[i]);
}

// A disk can change a bit by itself. So each save reads on in the chain's files, far enough to get
// through a model of some tens of gigabytes before its next anchor.
void Anchors::check_some_bytes(const std::vector<Step>& chain) {
  std::vector<std::pair<const Step*, size_t>> files;
  for (const Step& step : std::views::reverse(chain)) {
    for (size_t file = 0; file < seen_.at(step.summary.save_id).files.size(); ++file)
      files.emplace_back(&step, file);
  }
  const uint64_t enough =
      std::clamp(chain[0].summary.tensor_bytes / kMostDeltasInRow, 32 * kMiB, 1024 * kMiB);
  uint64_t bytes = read_ahead_;
  for (size_t done = 0; bytes < enough && done < files.size(); ++done) {
    next_to_read_ = next_to_read_ < files.size() ? next_to_read_ : 0;
    const auto [step, number] = files[next_to_read_++];
    const Manifest manifest = ManifestReader(run_ / step->name).read_all();
    const DataFile& file = manifest.table.files.at(number);
    FileCopy{file, extents_of(manifest).at(number), kMiB}.check(run_ / step->name / file.name);
    bytes += file.size + seen_.at(step->summary.save_id).manifest_size;
  }
  read_ahead_ = std::max(bytes, enough) - enough;
}

}  // namespace torchcairn
