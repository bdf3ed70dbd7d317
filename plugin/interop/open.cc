#include "interop/open.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/native_source.h"
#include "format/names.h"
#include "manager/history.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

[[noreturn]] void explain_file(const Location& file) {
  const std::string start = read_range(*file.open(), 0, 16);
  if (start.starts_with("PK\3\4") || start.starts_with("\x80\2")) {
    throw FormatError(
        file.quoted() +
        " is a torch.save file, not a torchcairn checkpoint. Read it with torch.load");
  }
  const bool is_inside = file.name() == kManifestName || save_id_of(file.name());
  throw FormatError(cat(file.quoted(), " is a file, but a checkpoint is a directory",
                        is_inside ? ". Pass the directory that it is in" : ""));
}

[[noreturn]] void explain_directory(const Location& directory) {
  const std::vector<FileInfo> entries = directory.list();
  std::string hint;
  if (std::ranges::any_of(
          entries, [](const FileInfo& entry) { return save_id_of(entry.name).has_value(); })) {
    hint = ". A save to it is under way or was interrupted";
  } else if (const auto latest = History::scan(directory).latest_step()) {
    hint = cat(". It is a manager's run: open it with Manager, or name a step such as ",
               (directory / cat(*latest)).quoted());
  }
  throw NotFoundError(
      cat(directory.quoted(), " is not a checkpoint: it has no ", kManifestName, hint));
}

}  // namespace

std::shared_ptr<Source> open_source(const std::string& path) {
  const Location location = Location::resolve(path);
  const std::optional<FileInfo> info = location.stat();
  if (!info)
    throw NotFoundError(
        cat("there is no checkpoint at ", location.quoted(), ": the path does not exist"));
  if (!info->is_directory) explain_file(location);
  try {
    return std::make_shared<NativeSource>(location);
  } catch (const NotFoundError&) {
    explain_directory(location);
  }
}

}  // namespace torchcairn
