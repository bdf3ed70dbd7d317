#include "save/single_file.h"

#include "base/log.h"
#include "base/text.h"
#include "format/names.h"
#include "format/receipts.h"
#include "format/removal.h"
#include "format/save_audience.h"
#include "format/save_files.h"
#include "storage/hidden_names.h"
#include "storage/stale_caches.h"

namespace torchcairn {
namespace {

// Several jobs may share the directory, and a draft that still grows is one of theirs.
constexpr double kSecondsUntilAbandoned = 15 * 60;

void remove_abandoned_drafts(const Location& directory) {
  for (const FileInfo& entry : directory.fs().list_starting_with(directory.path(), kDraftPrefix)) {
    if (seconds_since_1970() - entry.modified > kSecondsUntilAbandoned)
      directory.fs().remove((directory / entry.name).path());
  }
}

void remove_if_there(const Location& entry) {
  std::optional<FileInfo> found = entry.stat();
  if (!found) return;
  found->name = entry.name();
  remove_entries(entry.directory(), {&*found, 1});
}

}  // namespace

SingleFile::~SingleFile() {
  if (draft_) Failure::of([&] { draft_->fs().remove(draft_->path()); });
}

std::string SingleFile::begin() {
  std::string save_id = new_save_id();
  if (file_.is_on_object_store()) return save_id;
  make_directories(file_.directory());
  remove_abandoned_drafts(file_.directory());
  draft_ = only_file(save_id);
  return save_id;
}

std::optional<Location> SingleFile::only_file(const std::string& save_id) const {
  if (file_.is_on_object_store()) return file_;
  const Location draft = file_.directory() / formatted("{}{}", kDraftPrefix, save_id);
  const bool is_directory = file_.stat().value_or(FileInfo()).is_directory;
  return limited_to(draft, is_directory ? replaced_audience(file_) : audience_of(file_));
}

// No rename replaces a directory, so a checkpoint of that kind steps aside for a moment.
void SingleFile::rename_into_place(const Location& draft) const {
  const FileInfo found = file_.stat().value_or(FileInfo());
  const Location aside = file_.directory() / (file_.name() + ".replaced");
  await_visible(draft);
  if (found.is_directory && !found.is_link) {
    if (!has_manifest(file_) && !(file_ / "meta.pt").stat() && list_saves(file_).empty() &&
        !file_.list().empty())
      throw AlreadyExistsError(file_.quoted() + " is a directory, and no checkpoint");
    remove_if_there(aside);
    file_.fs().rename(file_.path(), aside.path());
  }
  file_.fs().rename(draft.path(), file_.path());
  file_.fs().sync_directory(file_.directory().path());
  remove_if_there(aside);
}

void SingleFile::put_in_place() {
  if (draft_) {
    rename_into_place(*draft_);
    draft_.reset();
  } else if (has_manifest(file_)) {
    delete_checkpoint(file_);
  }
}

void SingleFile::copy_from(const Location& original) {
  copy_file(original, only_file(begin()).value());
  put_in_place();
}

bool SingleFile::commit(Manifest& manifest, int /*ranks*/) {
  if (manifest.table.files.size() != 1 || !manifest.table.assets.empty())
    throw InvalidArgumentError(file_.quoted() + " is one file, so it can have no assets");
  put_in_place();
  log_info(formatted("saved {}: {}", file_.path(), size_text(manifest.summary.tensor_bytes)));
  if (recorder_) recorder_->after_commit();
  return false;
}

}  // namespace torchcairn
