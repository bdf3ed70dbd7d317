#include "run/leftovers.h"

#include <set>

#include "base/log.h"
#include "base/text.h"
#include "format/commit.h"

namespace torchcairn {
namespace {

// On an object store, nothing can stop a writer whose files are being removed.
constexpr double kObjectStoreLeftoverAge = 24 * 3600;

}  // namespace

void remove_leftovers(const Location& directory, const History& history,
                      const std::string& own_save) {
  const bool is_object_store = directory.fs().traits().is_object_store;
  const StrayOptions options{.min_age = is_object_store ? kObjectStoreLeftoverAge : 0,
                             .spares_copies = true,
                             .spared_save = own_save};
  std::set<std::string_view> clean;
  for (const Step& step : history.entries()) {
    if (step.is_alone) clean.insert(step.name);
  }
  for (const FileInfo& entry : directory.list()) {
    const Location path = directory / entry.name;
    try {
      if (entry.name == kRecordDraftName) directory.fs().remove(path.path());
      if (!Position::of_directory(entry.name) || !entry.is_directory || entry.is_link ||
          clean.contains(entry.name))
        continue;
      remove_strays(path, options);
      if (!is_object_store) directory.fs().remove_directory(path.path());
    } catch (const NotFoundError&) {
      continue;  // Another writer has removed it.
    } catch (const CancelledError&) {
      throw;
    } catch (const CheckpointError& error) {
      log_warning(formatted("leaving {} as it is: {}", path.quoted(), error.message()));
    }
  }
}

}  // namespace torchcairn
