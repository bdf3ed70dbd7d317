#include "format/commit.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <map>
#include <thread>

#include "base/log.h"
#include "base/parallel.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "format/manifest.h"
#include "format/names.h"
#include "format/save_audience.h"
#include "storage/stale_caches.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using FilesBySave = std::map<std::string, std::vector<FileInfo>>;

// On a cluster's file system each size is a request of its own, so a disk is asked only about
// entries that may be directories.
FilesBySave list_saves(const Location& directory, bool with_sizes = false) {
  FilesBySave saves;
  if (with_sizes || directory.fs().traits().is_object_store) {
    for (FileInfo& entry : directory.list()) {
      if (const auto id = save_id_of(entry.name)) saves[*id].push_back(std::move(entry));
    }
    return saves;
  }
  for (const std::string& name : directory.fs().names(directory.path())) {
    const std::optional<std::string> id = save_id_of(name);
    if (!id) continue;
    const FileInfo file{name};
    saves[*id].push_back(name == assets_name(*id) ? (directory / name).stat().value_or(file)
                                                  : file);
  }
  return saves;
}

// Leaves in `files` those that do not show at their size.
void keep_unseen(const Location& directory, std::vector<const DataFile*>& files) {
  constexpr size_t kFilesForEachThread = 16;
  std::map<std::string, uint64_t> sizes;
  if (directory.fs().traits().is_object_store) {
    for (const FileInfo& entry : directory.list()) sizes[entry.name] = entry.size;
  } else {
    // Listing has NFS check its caches. A look-up of what is not listed yet would be cached.
    for (const std::string& name : directory.fs().names(directory.path())) sizes[name] = 0;
    const size_t threads = std::clamp<size_t>(files.size() / kFilesForEachThread, 1, 32);
    parallel_for(files.size(), threads, [&](size_t i, size_t) {
      const auto listed = sizes.find(files[i]->name);
      if (listed == sizes.end()) return;
      listed->second = (directory / listed->first).stat().value_or(FileInfo()).size;
    });
  }
  std::erase_if(files, [&](const DataFile* file) { return sizes[file->name] == file->size; });
}

bool is_mark_of(const std::string& save_id, const FileInfo& entry) {
  return entry.name == marker_name(save_id) || entry.name == tombstone_name(save_id);
}

// Every release takes this name for a leftover's, and no rank gives it to a file.
std::string marker_draft_name(const std::string& save_id) {
  return data_file_name(save_id, INT_MAX, 0);
}

bool is_marked(const FilesBySave::value_type& save) {
  return std::ranges::any_of(save.second, [&](const FileInfo& entry) {
    return is_mark_of(save.first, entry) || entry.name == marker_draft_name(save.first);
  });
}

void remove_data(const Location& directory, const std::string& save_id,
                 const std::vector<FileInfo>& entries, size_t threads = 1) {
  const auto remove = [&](size_t i, size_t) {
    if (!is_mark_of(save_id, entries[i])) remove_entry(directory, entries[i]);
    note_progress();
  };
  // A cancelled save still clears up after itself, which parallel_for() would refuse.
  for (size_t i = 0; threads == 1 && i < entries.size(); ++i) remove(i, 0);
  if (threads > 1) parallel_for(entries.size(), threads, remove);
}

void remove_marks(const Location& directory, const std::string& save_id) {
  directory.fs().remove((directory / marker_name(save_id)).path());
  directory.fs().remove((directory / tombstone_name(save_id)).path());
}

// `name` is the save's marker or its manifest, and need not exist.
void bury(const Location& directory, std::string_view name, const std::string& save_id) {
  FileSystem& fs = directory.fs();
  if (fs.traits().is_object_store) return fs.remove((directory / name).path());
  try {
    fs.rename((directory / name).path(), (directory / tombstone_name(save_id)).path());
  } catch (const NotFoundError&) {  // NOLINT(*-empty-catch)
  } catch (const StorageError&) {
    // A full disk may refuse the rename, and needs this most.
    fs.remove((directory / name).path());
  }
}

// If `directory` is a link, removes only the link and returns true: its target is another run's.
bool remove_if_link(const Location& directory) {
  const bool is_link = directory.stat().value_or(FileInfo()).is_link;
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

// Step 3 of the protocol. Erases from `saves` the one that turns out to be current.
void retire(const Location& directory, FilesBySave& saves) {
  if (saves.empty()) return;
  for (const auto& [id, entries] : saves) bury(directory, marker_name(id), id);
  refresh_listing(directory);  // Or NFS may still open the manifest that one of them has replaced.
  const std::optional<std::string> current = current_save_id(directory);
  if (current) saves.erase(*current);
  // Another writer may have just committed. Make that durable before removing the save it replaced.
  directory.fs().sync_directory(directory.path());
  for (const auto& [id, entries] : saves) remove_data(directory, id, entries);
  if (!current) directory.fs().sync_directory(directory.path());
  for (const auto& save : saves) {
    if (!directory.fs().traits().is_object_store || is_marked(save))
      remove_marks(directory, save.first);
  }
}

void check_replaceable(const Location& directory) {
  bool has_manifest = false;
  bool has_saves = false;
  std::vector<std::string> foreign;
  for (const std::string& name : directory.fs().names(directory.path())) {
    if (save_id_of(name)) {
      has_saves = true;
    } else if (!is_clutter(name)) {
      has_manifest |=
          name == kManifestName && (directory.fs().traits().is_object_store ||
                                    !(directory / name).stat().value_or(FileInfo()).is_directory);
      foreign.push_back(quote(name));
    }
  }
  if (foreign.empty() ||
      (has_manifest && (has_saves || has_manifest_magic(directory / kManifestName)))) {
    return;
  }
  std::ranges::sort(foreign);
  throw AlreadyExistsError(formatted(
      "{} is not a checkpoint and is not empty: it holds {}. Save to a new or empty directory",
      directory.quoted(), join_first(foreign, 3)));
}

}  // namespace

Commit::Commit(Location directory, bool beside_others, std::string_view id_prefix)
    : directory_(std::move(directory)),
      save_id_(new_save_id(id_prefix)),
      is_object_store_(directory_.fs().traits().is_object_store),
      created_directory_(make_directories(directory_)) {
  if (!beside_others || (directory_ / kManifestName).stat()) check_replaceable(directory_);
  if (is_object_store_) return;
  if (!created_directory_) directory_ = limited_to(directory_, replaced_audience(directory_));
  try {
    create_by_renaming(directory_ / marker_draft_name(save_id_),
                       directory_ / marker_name(save_id_));
  } catch (const NotFoundError&) {
    check_not_retired();  // Another writer may have cleared the draft or the directory away.
    throw;
  }
}

Commit::~Commit() {
  if (may_be_visible_) return;
  try {
    remove_data(directory_, save_id_, list_saves(directory_)[save_id_]);
    if (!is_object_store_) remove_marks(directory_, save_id_);
    if (created_directory_) directory_.fs().remove_directory(directory_.path());
  } catch (const std::exception& error) {
    log_warning(formatted("the files of a failed save remain: {}", error.what()));
  }
}

void Commit::sync_marker() const {
  if (!is_object_store_) directory_.fs().sync_directory(directory_.path());
}

void Commit::check_not_retired() const {
  if (is_object_store_ || (directory_ / marker_name(save_id_)).stat()) return;
  throw ConflictError(
      formatted("another writer saved to or cleaned up {} during this save, which was dropped. "
                "Give each writer a path of its own",
                directory_.quoted()));
}

void Commit::await_files(const FileTable& table, double patience) const {
  std::vector<const DataFile*> unseen;
  for (const DataFile& file : table.files) unseen.push_back(&file);
  for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    keep_unseen(directory_, unseen);
    if (unseen.empty()) return;
    refresh_listing(directory_);
    check_not_retired();
    throw_if_cancelled();
    if (waited.seconds() >= patience) {
      throw StorageError(
          formatted("{} was written, but rank 0 does not see it whole. All ranks must save to one "
                    "shared file system, not to a disk of their own node",
                    (directory_ / unseen[0]->name).quoted()));
    }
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

void Commit::fence_rivals() const {
  for (const auto& [id, entries] : list_saves(directory_)) {
    if (id != save_id_) bury(directory_, marker_name(id), id);
  }
}

std::optional<std::string> Commit::replaced_save() const {
  try {
    return current_save_id(directory_);
  } catch (const CorruptionError&) {
    log_warning(formatted("replacing the damaged checkpoint {}", directory_.quoted()));
    return std::nullopt;
  }
}

void Commit::finish(const Manifest& manifest, double patience, const ReplaceCheck& check) {
  const std::string bytes = encode_manifest(manifest);
  await_files(manifest.table, patience);
  if (check && !is_object_store_) fence_rivals();
  const std::optional<std::string> replaced =
      check || is_object_store_ ? replaced_save() : std::nullopt;
  if (check && replaced) check(*replaced);
  if (is_object_store_) {
    throw_if_cancelled();
    may_be_visible_ = true;
    write_file(directory_ / kManifestName, bytes);
  } else {
    rename_into_place(bytes);
  }

  // The checkpoint is safe now, so a failure to tidy up is no failure of the save.
  try {
    FilesBySave others = list_saves(directory_);
    std::erase_if(others, [&](const auto& save) {
      return is_object_store_ ? save.first != replaced : save.first == save_id_;
    });
    retire(directory_, others);
  } catch (const CheckpointError& error) {
    log_warning(formatted("the files of a replaced save remain: {}", error.message()));
  }
}

std::optional<std::string> current_save_id(const Location& directory) {
  for (bool is_refreshed = false;; is_refreshed = true) {
    try {
      return ManifestReader(directory).summary().save_id;
    } catch (const NotFoundError&) {
      if (is_refreshed || !refresh_listing(directory)) return std::nullopt;
    }
  }
}

bool may_be_arriving(const Location& directory) {
  return !std::ranges::all_of(list_saves(directory), is_marked) &&
         !(directory / kManifestName).stat();
}

// A rival buries the marker before it replaces the save, and the rename then fails.
void amend_record(const Location& directory, const std::string& save_id, const StepRecord& record) {
  const auto check_current = [&] {
    if (current_save_id(directory) != save_id)
      throw ConflictError("another writer has replaced " + directory.quoted());
  };
  check_current();
  Manifest manifest = ManifestReader(directory).read_all();
  manifest.summary.record = record;
  FileSystem& fs = directory.fs();
  const Location file = directory / kManifestName;
  if (fs.traits().is_object_store) return write_file(file, encode_manifest(manifest));
  const Location marker = directory_of_save(directory, save_id) / marker_name(save_id);
  fs.remove(marker.path());
  write_file(marker, encode_manifest(manifest));
  check_current();
  fs.rename(marker.path(), file.path());
  fs.sync_directory(directory.path());
}

std::vector<FileInfo> remove_strays(const Location& directory, const StrayOptions& options) {
  const bool is_object_store = directory.fs().traits().is_object_store;
  FilesBySave saves = list_saves(directory);
  std::optional<std::string> current = current_save_id(directory);
  // Only strays are worth the requests for their sizes and times.
  if (!is_object_store && saves.size() > saves.count(current.value_or(""))) {
    saves = list_saves(directory, /*with_sizes=*/true);
    current = current_save_id(directory);
  }
  const bool spares_unmarked = options.spares_copies && !current && !is_object_store;
  const double limit = seconds_since_1970() - options.min_age;
  std::erase_if(saves, [&](const auto& save) {
    return save.first == current || save.first == options.spared_save ||
           (spares_unmarked && !is_marked(save)) ||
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
  const Location manifest = directory / kManifestName;
  const FilesBySave saves = list_saves(directory);
  if (manifest.stat() && (!saves.empty() || has_manifest_magic(manifest))) {
    // The manifest may be damaged, and as a rule there is one save.
    bury(directory, kManifestName, saves.empty() ? new_save_id() : saves.begin()->first);
  } else if (manifest.stat()) {
    return;  // Somebody else's file of that name.
  }
  remove_strays(directory);
  directory.fs().remove_directory(directory.path());
}

bool delete_save(const Location& directory, const std::string& save_id, size_t threads) {
  FilesBySave saves = list_saves(directory);
  const std::optional<std::string> current = current_save_id(directory);
  if (current && current != save_id)
    throw ConflictError("another writer has replaced " + directory.quoted());
  if (current && remove_if_link(directory)) return true;
  const std::vector<FileInfo> entries = std::exchange(saves[save_id], {});
  // What remains of a replaced save would pass for an arriving copy once the manifest has gone.
  std::erase_if(saves, [](const auto& save) { return save.second.empty() || is_marked(save); });
  if (current && !directory.fs().traits().is_object_store) retire(directory, saves);
  if (current) bury(directory, kManifestName, save_id);
  if (!current && (entries.empty() || directory.stat().value_or(FileInfo()).is_link)) return false;
  // No manifest may come back after a power loss to find its files gone, and no data without its
  // tombstone.
  directory.fs().sync_directory(directory.path());
  remove_data(directory, save_id, entries, threads);
  if (!directory.fs().traits().is_object_store) {
    directory.fs().sync_directory(directory.path());
    remove_marks(directory, save_id);
  }
  directory.fs().remove_directory(directory.path());
  return true;
}

}  // namespace torchcairn
