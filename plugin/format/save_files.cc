#include "format/save_files.h"

#include <climits>

#include "format/names.h"
#include "format/receipts.h"
#include "storage/stale_caches.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// `name` is the save's marker or its manifest, and need not exist.
void rename_to_tombstone(const Location& directory, std::string_view name,
                         const std::string& save_id) {
  FileSystem& fs = directory.fs();
  try {
    fs.rename((directory / name).path(), (directory / tombstone_name(save_id)).path());
  } catch (const NotFoundError&) {  // NOLINT(*-empty-catch)
  } catch (const StorageError&) {
    // A full disk may refuse the rename, and needs this most.
    fs.remove((directory / name).path());
  }
}

std::vector<FileInfo> without_marks(std::span<const FileInfo> entries) {
  std::vector<FileInfo> data;
  std::ranges::copy_if(entries, std::back_inserter(data),
                       [](const FileInfo& entry) { return !is_mark(entry.name); });
  return data;
}

// A save that was under way may have put its receipt since it was listed, and have found itself
// whole before its data went. What remains of it would pass for a damaged checkpoint.
void remove_rest_of(const Location& directory, const std::string& save_id) {
  const std::vector<FileInfo> rest = list_saves(directory)[save_id];
  if (receipts_among(rest).empty()) return;
  remove_entries(directory, without_marks(rest));
  withdraw_manifest(directory, save_id);
}

}  // namespace

FilesBySave by_save(std::span<const FileInfo> entries) {
  FilesBySave saves;
  for (const FileInfo& entry : entries) {
    if (const auto id = save_id_of(entry.name)) saves[*id].push_back(entry);
  }
  return saves;
}

FilesBySave list_saves(const Location& directory, bool with_sizes) {
  if (with_sizes || directory.is_on_object_store()) return by_save(directory.list());
  FilesBySave saves;
  for (const std::string& name : directory.fs().names(directory.path())) {
    const std::optional<std::string> id = save_id_of(name);
    if (!id) continue;
    const FileInfo file{name};
    saves[*id].push_back(name == assets_name(*id) ? (directory / name).stat().value_or(file)
                                                  : file);
  }
  return saves;
}

std::optional<ManifestReader> manifest_if_any(const Location& directory) {
  for (bool is_refreshed = false;; is_refreshed = true) {
    try {
      return ManifestReader(directory);
    } catch (const NotFoundError&) {
      if (is_refreshed || !refresh_listing(directory)) return std::nullopt;
    }
  }
}

std::optional<std::string> current_save_id(const Location& directory) {
  const std::optional<ManifestReader> manifest = manifest_if_any(directory);
  return manifest ? std::optional(manifest->summary().save_id) : std::nullopt;
}

std::string marker_draft_name(const std::string& save_id) {
  return data_file_name(save_id, INT_MAX, 0);
}

bool is_marked(const FilesBySave::value_type& save) {
  return std::ranges::any_of(save.second, [&](const FileInfo& entry) {
    return is_mark(entry.name) || entry.name == marker_draft_name(save.first);
  });
}

bool fence(const Location& directory, const FilesBySave& saves) {
  bool has_found_marker = false;
  for (const auto& [id, entries] : saves) {
    const bool has_marker = std::ranges::count(entries, marker_name(id), &FileInfo::name) > 0;
    has_found_marker |= has_marker;
    if (!directory.is_on_object_store()) {
      rename_to_tombstone(directory, marker_name(id), id);
    } else if (has_marker) {
      write_file(directory / tombstone_name(id), "");
    }
  }
  return has_found_marker;
}

void bury_manifest(const Location& directory, const std::string& save_id,
                   const FilesBySave& saves) {
  if (!directory.is_on_object_store())
    return rename_to_tombstone(directory, kManifestName, save_id);
  write_file(directory / tombstone_name(save_id), "");
  std::vector<FileInfo> manifests;
  for (const auto& [id, entries] : saves) {
    std::ranges::copy_if(entries, std::back_inserter(manifests), [](const FileInfo& entry) {
      return Receipt::named(entry.name).has_value();
    });
  }
  manifests.push_back({std::string(kManifestName)});
  remove_entries(directory, manifests);
}

void remove_data(const Location& directory, std::span<const FileInfo> entries, size_t threads) {
  const std::vector<FileInfo> data = without_marks(entries);
  remove_entries(directory, data, threads);
  if (!directory.is_on_object_store() || data.empty() || !receipts_among(data).empty()) return;
  const std::string save_id = save_id_of(data[0].name).value_or("");
  if (std::ranges::count(entries, marker_name(save_id), &FileInfo::name) > 0)
    remove_rest_of(directory, save_id);
}

void remove_marks(const Location& directory, const std::string& save_id) {
  remove_entries(directory,
                 std::vector<FileInfo>{{marker_name(save_id)}, {tombstone_name(save_id)}});
}

void retire(const Location& directory, FilesBySave& saves) {
  if (saves.empty()) return;
  fence(directory, saves);
  refresh_listing(directory);  // Or NFS may still open the manifest that one of them has replaced.
  const std::optional<std::string> current = current_save_id(directory);
  if (current) saves.erase(*current);
  // Another writer may have just committed. Make that durable before removing the save it replaced.
  directory.fs().sync_directory(directory.path());
  for (const auto& [id, entries] : saves) remove_data(directory, entries);
  if (!current) directory.fs().sync_directory(directory.path());
  for (const auto& save : saves) remove_marks(directory, save.first);
}

}  // namespace torchcairn
