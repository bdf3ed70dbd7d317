#include "format/commit.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <set>
#include <thread>

#include "base/log.h"
#include "base/parallel.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "format/receipts.h"
#include "format/save_audience.h"
#include "storage/stale_caches.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A disk is asked only for the sizes of `files`, on several threads.
std::vector<FileInfo> list_with_sizes(const Location& directory,
                                      std::span<const DataFile* const> files) {
  constexpr size_t kFilesForEachThread = 16;
  if (directory.is_on_object_store()) return directory.list();
  // Listing has NFS check its caches. A look-up of what is not listed yet would be cached.
  std::vector<std::string> names = directory.fs().names(directory.path());
  std::ranges::sort(names);
  std::vector<FileInfo> entries(files.size());
  const size_t threads = std::clamp<size_t>(files.size() / kFilesForEachThread, 1, 32);
  parallel_for(files.size(), threads, [&](size_t i, size_t) {
    if (std::ranges::binary_search(names, files[i]->name))
      entries[i] = (directory / files[i]->name).stat().value_or(FileInfo());
  });
  return entries;
}

bool has_entry(std::span<const FileInfo> entries, std::string_view name) {
  return std::ranges::count(entries, name, &FileInfo::name) > 0;
}

void check_replaceable(const Location& directory) {
  bool has_manifest_file = false;
  bool has_saves = false;
  bool has_receipt = false;
  std::vector<std::string> foreign;
  for (const std::string& name : directory.fs().names(directory.path())) {
    if (save_id_of(name)) {
      has_saves = true;
      has_receipt |= directory.is_on_object_store() && Receipt::named(name);
    } else if (!is_clutter(name)) {
      has_manifest_file |=
          name == kManifestName && (directory.is_on_object_store() ||
                                    !(directory / name).stat().value_or(FileInfo()).is_directory);
      foreign.push_back(quote(name));
    }
  }
  if (foreign.empty() || has_receipt ||
      (has_manifest_file && (has_saves || has_manifest_magic(directory / kManifestName)))) {
    return;
  }
  std::ranges::sort(foreign);
  throw AlreadyExistsError(formatted(
      "{} is not a checkpoint and is not empty: it holds {}. Save to a new or empty directory",
      directory.quoted(), join_first(foreign, 3)));
}

ManifestReader manifest_of_save(const Location& directory, const std::string& save_id) {
  std::optional<ManifestReader> manifest = manifest_if_any(directory);
  if (manifest && manifest->summary().save_id == save_id) return std::move(*manifest);
  throw ConflictError("another writer has replaced " + directory.quoted());
}

// A rival buries the marker before it replaces the save, and the rename then fails.
void amend_by_renaming(const Location& directory, const Manifest& manifest) {
  const std::string& save_id = manifest.summary.save_id;
  FileSystem& fs = directory.fs();
  const Location marker = directory_of_save(directory, save_id) / marker_name(save_id);
  fs.remove(marker.path());
  write_file(marker, encode_manifest(manifest));
  manifest_of_save(directory, save_id);
  fs.rename(marker.path(), (directory / kManifestName).path());
  fs.sync_directory(directory.path());
}

void amend_by_putting(const Location& directory, Manifest& manifest) {
  const std::string& save_id = manifest.summary.save_id;
  std::vector<FileInfo> outdated =
      directory.fs().list_starting_with(directory.path(), kReceiptPrefix);
  const std::string bytes = encode_revised(manifest, outdated);
  write_file(directory / receipt_of(manifest.summary).name(), bytes);
  write_file(directory / kManifestName, bytes);
  std::erase_if(outdated, [&](const FileInfo& entry) { return save_id_of(entry.name) != save_id; });
  remove_entries(directory, outdated);
  mend_manifest(directory);
  manifest_of_save(directory, save_id);
}

}  // namespace

Commit::Commit(Location directory, bool beside_others, std::string_view id_prefix)
    : directory_(std::move(directory)), save_id_(new_save_id(id_prefix)) {
  for (bool has_waited = false;; has_waited = true) {
    try {
      begin(beside_others);
      return;
    } catch (const NotFoundError&) {
      if (!has_waited && !created_directory_ && await_forgetting(directory_)) continue;
      check_not_retired();  // Another writer may have cleared the draft or the directory away.
      throw;
    }
  }
}

void Commit::begin(bool beside_others) {
  created_directory_ = make_directories(directory_);
  if (!beside_others || (directory_ / kManifestName).stat()) check_replaceable(directory_);
  if (directory_.is_on_object_store()) return write_file(directory_ / marker_name(save_id_), "");
  if (!created_directory_) directory_ = limited_to(directory_, replaced_audience(directory_));
  create_by_renaming(directory_ / marker_draft_name(save_id_), directory_ / marker_name(save_id_));
}

Commit::~Commit() {
  if (may_be_visible_) return;
  try {
    remove_data(directory_, list_saves(directory_)[save_id_]);
    remove_marks(directory_, save_id_);
    if (created_directory_) directory_.fs().remove_directory(directory_.path());
  } catch (const std::exception& error) {
    log_warning(formatted("the files of a failed save remain: {}", error.what()));
  }
}

void Commit::sync_marker() const { directory_.fs().sync_directory(directory_.path()); }

void Commit::check_not_retired() const {
  if (directory_.is_on_object_store() ? is_retired_in(directory_.list())
                                      : !(directory_ / marker_name(save_id_)).stat())
    fail_as_retired();
}

bool Commit::is_retired_in(std::span<const FileInfo> entries) const {
  return !has_entry(entries, marker_name(save_id_)) || has_entry(entries, tombstone_name(save_id_));
}

void Commit::fail_as_retired() const {
  throw ConflictError(
      formatted("another writer saved to or cleaned up {} during this save, which was dropped. "
                "Give each writer a path of its own",
                directory_.quoted()));
}

std::vector<FileInfo> Commit::await_files(const FileTable& table, double patience) const {
  std::vector<const DataFile*> unseen;
  for (const DataFile& file : table.files) unseen.push_back(&file);
  bool is_refreshed = false;
  for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    const std::vector<FileInfo> entries = list_with_sizes(directory_, unseen);
    std::map<std::string_view, uint64_t> sizes;
    for (const FileInfo& entry : entries) sizes[entry.name] = entry.size;
    std::erase_if(unseen, [&](const DataFile* file) { return sizes[file->name] == file->size; });
    if (unseen.empty()) return entries;
    const bool was_stale = refresh_listing(directory_) && !std::exchange(is_refreshed, true);
    check_not_retired();
    // A lone rank's own object is gone only if it was removed, whatever a late marker says.
    if (patience == 0 && directory_.is_on_object_store()) fail_as_retired();
    throw_if_cancelled();
    if (!was_stale && waited.seconds() >= patience) {
      throw StorageError(
          formatted("{} was written, but rank 0 does not see it whole. All ranks must save to one "
                    "shared file system, not to a disk of their own node",
                    (directory_ / unseen[0]->name).quoted()));
    }
  }
}

FilesBySave Commit::others_in(FilesBySave saves) const {
  saves.erase(save_id_);
  return saves;
}

std::optional<ManifestReader> Commit::replaced_manifest() const {
  try {
    return manifest_if_any(directory_);
  } catch (const CorruptionError&) {
    log_warning(formatted("replacing the damaged checkpoint {}", directory_.quoted()));
    return std::nullopt;
  } catch (const ConflictError&) {
    return ManifestReader::of_file(directory_ / kManifestName);  // Both saves are about to go.
  }
}

void Commit::finish(Manifest& manifest, double patience, const ReplaceCheck& check) {
  manifest.summary.revision = 0;
  const std::vector<FileInfo> entries = await_files(manifest.table, patience);
  directory_.is_on_object_store() ? commit_by_putting(manifest, entries, check)
                                  : commit_by_renaming(manifest, check);
}

void Commit::commit_by_renaming(const Manifest& manifest, const ReplaceCheck& check) {
  const std::string bytes = encode_manifest(manifest);
  if (check) {
    fence(directory_, others_in(list_saves(directory_)));
    if (const auto replaced = replaced_manifest()) check(replaced->summary().save_id);
  }
  rename_into_place(bytes);
  // The checkpoint is safe now, so a failure to tidy up is no failure of the save.
  try {
    FilesBySave others = others_in(list_saves(directory_));
    retire(directory_, others);
  } catch (const CheckpointError& error) {
    log_warning(formatted("the files of a replaced save remain: {}", error.message()));
  }
}

void Commit::rename_into_place(const std::string& manifest) {
  const Location marker = directory_ / marker_name(save_id_);
  try {
    write_file(marker, manifest, WriteMode::kExisting);
    directory_.fs().sync_directory(directory_.path());
    throw_if_cancelled();
    may_be_visible_ = true;
    directory_.fs().rename(marker.path(), (directory_ / kManifestName).path());
  } catch (const NotFoundError&) {
    // NFS can report this for a rename that it has carried out.
    if (!may_be_visible_ || current_save_id(directory_) != save_id_) {
      may_be_visible_ = false;
      check_not_retired();
      throw;
    }
  } catch (const StorageError&) {
    may_be_visible_ = may_be_visible_ && !marker.stat();
    throw;
  }
  directory_.fs().sync_directory(directory_.path());
}

void Commit::commit_by_putting(Manifest& manifest, std::span<const FileInfo> entries,
                               const ReplaceCheck& check) {
  if (is_retired_in(entries)) fail_as_retired();
  const FilesBySave others = others_in(by_save(entries));
  const bool has_rivals = fence(directory_, others);
  if (!others.empty() || has_entry(entries, kManifestName)) {
    std::optional<ManifestReader> replaced = replaced_manifest();
    if (replaced && check) check(replaced->summary().save_id);
    if (replaced) ensure_receipt(directory_, entries, *replaced);
  }
  const std::string bytes = encode_revised(manifest, entries);
  throw_if_cancelled();
  may_be_visible_ = true;
  write_file(directory_ / receipt_of(manifest.summary).name(), bytes);
  write_file(directory_ / kManifestName, bytes);
  confirm_and_remove(manifest.table, others);
  if (has_rivals) mend_manifest(directory_);
  try {
    directory_.fs().remove((directory_ / marker_name(save_id_)).path());
  } catch (const StorageError& error) {
    log_warning(formatted("the marker of a finished save remains: {}", error.message()));
  }
}

// While another save is whole, a late request can make it the checkpoint. So this is no mere
// tidying.
void Commit::confirm_and_remove(const FileTable& table, const FilesBySave& others) {
  FilesBySave saves = list_saves(directory_);
  const std::vector<FileInfo>& own = saves[save_id_];
  std::set<std::string_view> names;
  for (const FileInfo& entry : own) names.insert(entry.name);
  // The marker alone does not tell, since a late request may have put it back.
  const bool is_intact =
      names.contains(marker_name(save_id_)) &&
      (table.assets.empty() || names.contains(assets_name(save_id_))) &&
      std::ranges::all_of(table.files, [&](const DataFile& it) { return names.contains(it.name); });
  if (!is_intact || is_retired_in(own)) {
    // One that is intact may have been taken for the checkpoint meanwhile, and so has to stay.
    if (!is_intact) remove_data(directory_, own);
    is_intact ? mend_manifest(directory_) : withdraw_manifest(directory_, save_id_);
    fail_as_retired();
  }
  try {
    for (const auto& other : others) remove_data(directory_, saves[other.first]);
    for (const auto& other : others) {
      if (is_marked(other)) remove_marks(directory_, other.first);
    }
  } catch (const StorageError& error) {
    throw StorageError(formatted("{} was saved, but what it replaces could not be removed: {}",
                                 directory_.quoted(), error.message()));
  }
}

void amend_manifest(const Location& directory, const std::string& save_id,
                    const std::function<void(Manifest&)>& change) {
  Manifest manifest = manifest_of_save(directory, save_id).read_all();
  change(manifest);
  // A copy from an object store has the receipt of the old manifest with it.
  if (manifest.summary.revision > 0) ++manifest.summary.revision;
  directory.is_on_object_store() ? amend_by_putting(directory, manifest)
                                 : amend_by_renaming(directory, manifest);
}

}  // namespace torchcairn
