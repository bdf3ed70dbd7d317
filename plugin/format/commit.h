// Making a checkpoint appear. No manifest, no checkpoint.
//
// On a file system with rename:
//   1. Create the marker <save id>.pending, no more readable than what the save replaces. Write and
//      sync the data files, no more readable than the marker.
//   2. Check that every file is there at its size. Fill and sync the marker, sync the directory,
//      rename the marker to manifest.pb, and sync the directory again.
//   3. Retire every other save: rename its marker to a tombstone, so that it can no longer commit;
//      read the manifest again; and remove its files unless it has just committed.
//
// On an object store:
//   1. Put the marker, and the data files.
//   2. List the directory, and put a tombstone for every other save that has a marker. Put the
//      receipt (format/receipts.h), and manifest.pb.
//   3. List again. Without its marker or a file, or with a tombstone, the save has failed.
//      Otherwise remove the saves of the first listing, and then the marker.
// Each writer puts its tombstones before it looks for its own, so no two remove each other.
#pragma once

#include <functional>

#include "format/manifest.h"
#include "format/save_files.h"

namespace torchcairn {

// The coordinator's side of one save.
class Commit {
 public:
  // Throws AlreadyExistsError if the path holds anything but a checkpoint or the remains of one.
  // With `beside_others` it may hold any files but somebody else's manifest.pb.
  explicit Commit(Location directory, bool beside_others = false, std::string_view id_prefix = "");
  // Unless finish() got as far as the manifest, removes all that the save wrote.
  ~Commit();
  Commit(const Commit&) = delete;
  Commit& operator=(const Commit&) = delete;

  const std::string& save_id() const { return save_id_; }

  // Before data is written, so that no power loss leaves that without the marker.
  void sync_marker() const;

  // Is given the id of the save that is about to be replaced, and throws to prevent that.
  using ReplaceCheck = std::function<void(const std::string& save_id)>;

  // Waits up to `patience` seconds for other ranks' files to show. Throws ConflictError if a rival
  // has retired this save. With a check, rivals are fenced off first, so that its answer holds.
  // It sets the manifest's revision.
  void finish(Manifest& manifest, double patience, const ReplaceCheck& check = {});

  // Throws ConflictError if a rival has retired this save, which explains any file that is gone.
  void check_not_retired() const;

 private:
  void begin(bool beside_others);
  // Returns the listing that has them all.
  std::vector<FileInfo> await_files(const FileTable& table, double patience) const;
  FilesBySave others_in(FilesBySave saves) const;
  std::optional<ManifestReader> replaced_manifest() const;
  bool is_retired_in(std::span<const FileInfo> entries) const;
  [[noreturn]] void fail_as_retired() const;
  void commit_by_renaming(const Manifest& manifest, const ReplaceCheck& check);
  void rename_into_place(const std::string& manifest);
  void commit_by_putting(Manifest& manifest, std::span<const FileInfo> entries,
                         const ReplaceCheck& check);
  void confirm_and_remove(const FileTable& table, const FilesBySave& others);

  Location directory_;
  std::string save_id_;
  bool created_directory_ = false;
  bool may_be_visible_ = false;
};

// Changes the manifest of a committed save, atomically and durably. Throws ConflictError if the
// directory has another save.
void amend_manifest(const Location& directory, const std::string& save_id,
                    const std::function<void(Manifest&)>& change);

}  // namespace torchcairn
