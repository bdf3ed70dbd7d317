#include "manager/leftovers.h"

#include "base/log.h"
#include "base/text.h"
#include "format/commit.h"
#include "format/names.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// On an object store, nothing can stop a writer whose files are being removed.
constexpr double kObjectStoreLeftoverAge = 24 * 3600;

// A save that crashes leaves its marker.
bool has_data_of_no_save(const Location& step) {
  bool has_data = false;
  for (const FileInfo& entry : step.list()) {
    const std::optional<std::string> id = save_id_of(entry.name);
    if (entry.name == kManifestName || (id && entry.name == marker_name(*id))) return false;
    has_data |= id.has_value();
  }
  return has_data;
}

}  // namespace

void remove_leftovers(const Location& directory, const History& history) {
  const bool is_object_store = directory.fs().traits().is_object_store;
  for (const FileInfo& entry : directory.list()) {
    const std::optional<Position> position = Position::of_directory(entry.name);
    if (!entry.is_directory || entry.is_link || !position) continue;
    const Location step = directory / entry.name;
    const bool is_later = history.latest() == nullptr || *position > history.latest()->position;
    try {
      if (is_object_store) {
        remove_strays(step, {.min_age = kObjectStoreLeftoverAge});
      } else if (is_later && has_data_of_no_save(step)) {
        log_warning(
            formatted("{} has data but no manifest, so it does not count. If it is a copy, let it "
                      "finish first. Saving that step or `torchcairn gc` removes it",
                      step.quoted()));
      } else {
        remove_strays(step);
        directory.fs().remove_directory(step.path());
      }
    } catch (const CheckpointError& error) {
      log_warning(formatted("leaving {} as it is: {}", step.quoted(), error.message()));
    }
  }
}

}  // namespace torchcairn
