// The saves that share one directory, and how one is stopped and removed. See format/commit.h.
#pragma once

#include <map>
#include <span>

#include "format/manifest.h"

namespace torchcairn {

using FilesBySave = std::map<std::string, std::vector<FileInfo>>;

FilesBySave by_save(std::span<const FileInfo> entries);
// On a cluster's file system each size is a request of its own, so a disk is asked for none unless
// they are wanted.
FilesBySave list_saves(const Location& directory, bool with_sizes = false);

// Nothing if there is no manifest. On a network mount these make sure of that.
std::optional<ManifestReader> manifest_if_any(const Location& directory);
std::optional<std::string> current_save_id(const Location& directory);

// What a marker is made from on a disk. Every release takes this name for a leftover's, and no rank
// gives it to a file.
std::string marker_draft_name(const std::string& save_id);
// Whether a marker or a tombstone says that torchcairn is writing or removing it.
bool is_marked(const FilesBySave::value_type& save);

// Has every save that is under way fail to commit. Says whether there was one with a marker.
bool fence(const Location& directory, const FilesBySave& saves);
// After this the directory has no checkpoint, and the save's files are known as leftovers.
void bury_manifest(const Location& directory, const std::string& save_id, const FilesBySave& saves);

// All but its marker and its tombstone, with up to `threads` requests at a time.
void remove_data(const Location& directory, std::span<const FileInfo> entries, size_t threads = 1);
void remove_marks(const Location& directory, const std::string& save_id);

// Fences and removes the saves, but for one that turns out to be current, which it erases.
void retire(const Location& directory, FilesBySave& saves);

}  // namespace torchcairn
