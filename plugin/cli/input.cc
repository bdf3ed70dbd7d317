#include "cli/input.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/text.h"
#include "cli/python.h"
#include "cli/terminal.h"
#include "format/names.h"
#include "torchcairn/errors.h"

namespace torchcairn::cli {
namespace {

History history_if_run(const Location& location) {
  const std::optional<FileInfo> info = location.stat();
  const bool may_be_run = info && info->is_directory && !(location / kManifestName).stat();
  return may_be_run ? History::scan(location) : History();
}

}  // namespace

Location existing_directory(const std::string& path) {
  Location directory = Location::resolve(path);
  const std::optional<FileInfo> info = directory.stat();
  if (!info) throw NotFoundError(directory.quoted() + " does not exist");
  if (!info->is_directory) {
    throw InvalidArgumentError(directory.quoted() + " is a file, not the directory of a run");
  }
  return directory;
}

std::vector<const HistoryEntry*> in_order(const History& history) {
  std::vector<const HistoryEntry*> entries;
  for (const HistoryEntry& entry : history.entries()) entries.push_back(&entry);
  std::ranges::sort(entries, {}, &HistoryEntry::position);
  return entries;
}

std::vector<std::string> checkpoints_of_run(const Location& location) {
  const History history = history_if_run(location);
  std::vector<std::string> paths;
  for (const HistoryEntry* entry : in_order(history)) {
    paths.push_back((location / entry->position.directory_name()).path());
  }
  return paths;
}

std::string checkpoint_at(const std::string& path) {
  const Location location = Location::resolve(path);
  const std::vector<Position> order = history_if_run(location).resume_order();
  if (order.empty()) return location.path();
  complain(
      cat(location.quoted(), " is a run: using its latest checkpoint, ", order[0].to_string()));
  return (location / order[0].directory_name()).path();
}

TemporaryDirectory::TemporaryDirectory() {
  std::error_code error;
  path_ = std::filesystem::temp_directory_path(error) / "torchcairn-XXXXXX";
  if (!error && mkdtemp(path_.data()) == nullptr) error = {errno, std::generic_category()};
  if (error) {
    throw StorageError(cat("cannot make a temporary directory: ", error.message(), ". Set TMPDIR"));
  }
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code error;
  std::filesystem::remove_all(path_, error);
  if (error) complain(cat("cannot remove ", quote(path_), ": ", error.message()));
}

Input::Input(const std::string& path, const IoOptions& options)
    : path_(checkpoint_at(path)), format_(format_of(path_)) {
  if (!needs_python(format_)) {
    source_ = open_source(path_);
    return;
  }
  const std::string copy = copy_.emplace().path() + "/copy";
  for (const auto& [key, reason] : convert_in_python(path_, copy, {.io = options}).left_out) {
    complain(cat("leaving out ", quote(key), " of ", quote(path_), ": ", printable(reason)));
  }
  source_ = open_source(copy);
}

}  // namespace torchcairn::cli
