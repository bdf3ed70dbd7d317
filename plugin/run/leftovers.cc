#include "run/leftovers.h"

#include <set>

#include "base/log.h"
#include "base/text.h"
#include "format/removal.h"

namespace torchcairn {
void remove_leftovers(const Location& directory, const History& history,
                      const std::string& own_save) {
  const StrayOptions options{.spares_copies = true, .spared_save = own_save};
  std::set<std::string_view> clean;
  for (const Step& step : history.entries()) {
    if (step.is_alone) clean.insert(step.name);
  }
  for (const FileInfo& entry : directory.list()) {
    const Location path = directory / entry.name;
    try {
      if (entry.name == kRecordDraftName) directory.fs().remove(path.path());
      if (!history.naming().position_of(entry.name) || !entry.is_directory || entry.is_link ||
          clean.contains(entry.name))
        continue;
      remove_strays(path, options);
      directory.fs().remove_directory(path.path());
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
