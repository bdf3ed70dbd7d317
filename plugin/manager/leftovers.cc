#include "manager/leftovers.h"

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "format/commit.h"
#include "format/names.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// On an object store, nothing can stop a writer whose files are being removed.
constexpr double kObjectStoreLeftoverAge = 24 * 3600;

// Whether a save's data is not needed under `position`: a record lists it as pruned from there, or
// a further step has it whole.
bool is_spare(const History& history, const Position& position, const std::string& save_id) {
  const std::string name = commit_name(position, save_id);
  return std::ranges::any_of(history.entries(), [&](const HistoryEntry& entry) {
    return std::ranges::count(entry.record.expired, name) > 0 ||
           (entry.position > position && entry.summary.save_id == save_id);
  });
}

// A save that crashes leaves its marker.
bool may_be_arriving(const Location& step, const Position& position, const History& history) {
  std::set<std::string> saves;
  for (const FileInfo& entry : step.list()) {
    const std::optional<std::string> id = save_id_of(entry.name);
    if (entry.name == kManifestName || (id && entry.name == marker_name(*id))) return false;
    if (id) saves.insert(*id);
  }
  return !std::ranges::all_of(
      saves, [&](const std::string& id) { return is_spare(history, position, id); });
}

}  // namespace

void remove_leftovers(const Location& directory, const History& history) {
  const bool is_object_store = directory.fs().traits().is_object_store;
  std::set<Position> clean;
  for (const HistoryEntry& entry : history.entries()) {
    if (entry.is_alone) clean.insert(entry.position);
  }
  for (const FileInfo& entry : directory.list()) {
    const std::optional<Position> position = Position::of_directory(entry.name);
    if (!position) continue;
    const Location step = directory / entry.name;
    if (entry.is_link && !entry.is_directory)
      log_warning(formatted("{} is a link that leads to no directory, so it does not count",
                            step.quoted()));
    if (!entry.is_directory || entry.is_link || clean.contains(*position)) continue;
    try {
      if (is_object_store) {
        remove_strays(step, {.min_age = kObjectStoreLeftoverAge});
      } else if (may_be_arriving(step, *position, history)) {
        log_warning(
            formatted("{} has data but no manifest, so it does not count. If it is a copy, let it "
                      "finish first. Saving that step or `torchcairn gc` removes it",
                      step.quoted()));
      } else {
        remove_strays(step);
        directory.fs().remove_directory(step.path());
      }
    } catch (const NotFoundError&) {
      continue;  // Another writer has removed it.
    } catch (const CheckpointError& error) {
      log_warning(formatted("leaving {} as it is: {}", step.quoted(), error.message()));
    }
  }
}

}  // namespace torchcairn
