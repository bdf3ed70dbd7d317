// Making a checkpoint appear, and making one go. No manifest, no checkpoint.
//
// On a file system with rename:
//   1. Create the marker <save id>.pending, no more readable than what the save replaces. Write and
//      sync the data files, no more readable than the marker.
//   2. Check that every file is there at its size. Fill and sync the marker, sync the directory,
//      rename the marker to manifest.pb, and sync the directory again.
//   3. Retire every other save: rename its marker to a tombstone, so that it can no longer commit;
//      read the manifest again; and remove its files unless it has just committed.
//
// A deletion starts by renaming the manifest to a tombstone, and removes that last. So data that
// has none of the three is no leftover of ours. It may be a copy that is still arriving.
//
// On an object store the commit is one put. Nothing can fence off a rival there, so only the
// replaced save is removed, and strays wait for remove_strays() with an age.
#pragma once

#include <functional>

#include "format/records.h"
#include "storage/location.h"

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
  void finish(const Manifest& manifest, double patience, const ReplaceCheck& check = {});

  // Throws ConflictError if a rival has retired this save, which explains any file that is gone.
  void check_not_retired() const;

 private:
  void await_files(const FileTable& table, double patience) const;
  void fence_rivals() const;
  std::optional<std::string> replaced_save() const;
  void rename_into_place(const std::string& manifest);

  Location directory_;
  std::string save_id_;
  bool is_object_store_;
  bool created_directory_ = false;
  bool may_be_visible_ = false;
};

// The id in the directory's manifest, or nothing if there is no manifest. On a network mount it
// makes sure of that.
std::optional<std::string> current_save_id(const Location& directory);

// Whether the directory has no manifest, and data with neither a marker nor a tombstone. On an
// object store, a save that is under way or has crashed looks the same.
bool may_be_arriving(const Location& directory);

// Changes the step record of a committed save, atomically and durably. Throws ConflictError if the
// directory has another save.
void amend_record(const Location& directory, const std::string& save_id, const StepRecord& record);

struct StrayOptions {
  double min_age = 0;  // Seconds since the last change to any of a save's files.
  bool dry_run = false;
  bool spares_copies = false;  // See may_be_arriving(). It has no effect on an object store.
  std::string spared_save{};
};

// Removes the files of saves other than the current one, and returns them. It ends a save that is
// under way unless `min_age` spares it. Throws, removing nothing, if the manifest is unreadable.
std::vector<FileInfo> remove_strays(const Location& directory, const StrayOptions& options = {});

// Removes the manifest, then all else that torchcairn wrote, then the directory if it is empty.
void delete_checkpoint(const Location& directory);

// The same for one save alone, with up to `threads` requests at a time. It finishes a deletion that
// has failed, and says whether there was anything. Throws ConflictError, removing nothing, if that
// is another save.
bool delete_save(const Location& directory, const std::string& save_id, size_t threads);

}  // namespace torchcairn
