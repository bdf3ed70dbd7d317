#include "cli/input.h"

#include "base/text.h"
#include "cli/python.h"
#include "cli/terminal.h"
#include "torchcairn/errors.h"

namespace torchcairn::cli {

Location existing_directory(const std::string& path) {
  Location directory = Location::resolve(path);
  const std::optional<FileInfo> info = directory.stat();
  if (!info) throw NotFoundError(directory.quoted() + " does not exist");
  if (!info->is_directory) {
    throw InvalidArgumentError(directory.quoted() + " is a file, not the directory of a run");
  }
  return directory;
}

std::vector<std::string> checkpoints_of_run(const Location& location) {
  const History history = History::survey_if_run(location);
  std::vector<std::string> paths;
  for (const HistoryEntry& entry : history.entries()) {
    paths.push_back((location / entry.position.directory_name()).path());
  }
  return paths;
}

std::string checkpoint_at(const std::string& path) {
  const Location location = Location::resolve(path);
  const std::optional<Position> latest = History::survey_if_run(location).to_read();
  if (!latest) return location.path();
  complain(formatted("{} is a run: using its latest checkpoint, {}", location.quoted(),
                     latest->to_string()));
  return (location / latest->directory_name()).path();
}

Input::Input(const std::string& path, const IoOptions& options)
    : path_(checkpoint_at(path)), format_(format_of(path_)) {
  if (!needs_python(format_)) {
    source_ = open_source(path_);
    return;
  }
  const std::string copy = copy_.emplace().path() + "/copy";
  for (const auto& [key, reason] : convert_in_python(path_, copy, {.io = options}).left_out) {
    complain(formatted("leaving out {} of {}: {}", quote(key), quote(path_), printable(reason)));
  }
  source_ = open_source(copy);
}

}  // namespace torchcairn::cli
