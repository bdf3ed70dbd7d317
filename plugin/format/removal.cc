#include "format/removal.h"

#include <utility>

#include "base/stopwatch.h"
#include "base/text.h"
#include "format/receipts.h"
#include "format/save_files.h"
#include "storage/stale_caches.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// If `directory` is a link, removes only the link and returns true: its target is another run's.
bool remove_if_link(const Location& directory) {
  const bool is_link =
      !directory.is_on_object_store() && directory.stat().value_or(FileInfo()).is_link;
  if (is_link) directory.fs().remove(directory.path());
  return is_link;
}

// Looks inside directories too, because an object store keeps no time for them.
bool changed_since(double time, const Location& directory, const std::vector<FileInfo>& entries) {
  return std::ranges::any_of(entries, [&](const FileInfo& entry) {
    const Location inner = directory / entry.name;
    return entry.modified > time ||
           (entry.is_directory && !entry.is_link && changed_since(time, inner, inner.list()));
  });
}

// Nothing unless it is a step of a run, with a sound manifest.
std::optional<Summary> summary_of_step(const Location& directory) {
  const std::string name = directory.name();
  if (name.empty() || !parse_int(name.substr(name.size() - 1))) return std::nullopt;
  try {
    const Summary summary = ManifestReader(directory).summary();
    return summary.record ? std::optional(summary) : std::nullopt;
  } catch (const CancelledError&) {
    throw;
  } catch (const CheckpointError&) {
    return std::nullopt;
  }
}

}  // namespace

void check_is_no_base(const Location& directory) {
  const std::optional<Summary> own = summary_of_step(directory);
  if (!own) return;
  const Location run = directory.directory();
  for (const std::string& name : run.fs().names(run.path())) {
    const std::optional<Summary> other = summary_of_step(run / name);
    if (!other || !other->needs_base()) continue;
    const DeltaSummary& delta = other->delta.value();
    if (delta.base_name != directory.name() || delta.base_id != own->identity()) continue;
    throw InvalidArgumentError(formatted(
        "{} is stored as its difference from {}, and would be lost with it. Remove that step first",
        (run / name).quoted(), directory.quoted()));
  }
}

bool may_be_arriving(const Location& directory) {
  const FilesBySave saves = list_saves(directory);
  // On an object store, a manifest that has come before all its files does not count.
  if (saves.empty() && directory.is_on_object_store())
    return has_manifest(directory) && !current_save_id(directory);
  return !std::ranges::all_of(saves, is_marked) && !has_manifest(directory);
}

std::vector<FileInfo> remove_strays(const Location& directory, const StrayOptions& options) {
  FilesBySave saves = list_saves(directory);
  std::optional<std::string> current = current_save_id(directory);
  // Only strays are worth the requests for their sizes and times.
  if (!directory.is_on_object_store() && saves.size() > saves.count(current.value_or(""))) {
    saves = list_saves(directory, /*with_sizes=*/true);
    current = current_save_id(directory);
  }
  const double limit = seconds_since_1970() - options.min_age;
  std::erase_if(saves, [&](const auto& save) {
    return save.first == current || save.first == options.spared_save ||
           (options.spares_copies && !current && !is_marked(save)) ||
           (options.min_age > 0 && changed_since(limit, directory, save.second));
  });
  if (!options.dry_run) retire(directory, saves);
  std::vector<FileInfo> removed;
  for (const auto& [id, entries] : saves)
    removed.insert(removed.end(), entries.begin(), entries.end());
  return removed;
}

void delete_checkpoint(const Location& directory) {
  if (remove_if_link(directory)) return;
  const FilesBySave saves = list_saves(directory);
  if (has_manifest(directory)) {
    if (saves.empty() && !has_manifest_magic(directory / kManifestName)) return;  // Not ours.
    // The manifest may be damaged, and as a rule there is one save.
    bury_manifest(directory, saves.empty() ? new_save_id() : saves.begin()->first, saves);
  }
  // While its data is there, a late request could make a save current again.
  if (directory.is_on_object_store()) {
    fence(directory, saves);
    for (const auto& [id, entries] : saves) remove_data(directory, entries);
  }
  remove_strays(directory);
  directory.fs().remove_directory(directory.path());
}

bool delete_save(const Location& directory, const std::string& save_id, size_t threads) {
  refresh_listing(directory);  // Data that a cached listing hides would stay for ever.
  FilesBySave saves = list_saves(directory);
  const std::optional<std::string> current = current_save_id(directory);
  if (current && current != save_id)
    throw ConflictError("another writer has replaced " + directory.quoted());
  if (current && remove_if_link(directory)) return true;
  const std::vector<FileInfo> entries = std::exchange(saves[save_id], {});
  // Once the manifest has gone, what remains of a replaced save would pass for an arriving copy,
  // and a save with a receipt for the checkpoint.
  std::erase_if(saves, [](const auto& save) {
    return save.second.empty() || (is_marked(save) && receipts_among(save.second).empty());
  });
  if (current) retire(directory, saves);
  if (current) bury_manifest(directory, save_id, {{save_id, entries}});
  if (!current && (entries.empty() || directory.stat().value_or(FileInfo()).is_link)) return false;
  // No manifest may come back after a power loss to find its files gone, and no data without its
  // tombstone.
  directory.fs().sync_directory(directory.path());
  remove_data(directory, entries, threads);
  directory.fs().sync_directory(directory.path());
  remove_marks(directory, save_id);
  directory.fs().remove_directory(directory.path());
  return true;
}

}  // namespace torchcairn
