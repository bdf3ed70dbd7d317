// Making a checkpoint go, and clearing up after saves that never became one.
//
// A deletion starts by putting a tombstone in the manifest's place, and removes that last. So data
// that has no manifest, marker or tombstone is no leftover of ours. It may be a copy that is still
// arriving.
#pragma once

#include "storage/location.h"

namespace torchcairn {

// Whether the directory has no checkpoint, and files of one with neither a marker nor a tombstone.
bool may_be_arriving(const Location& directory);

struct StrayOptions {
  double min_age = 0;  // Seconds since the last change to any of a save's files.
  bool dry_run = false;
  bool spares_copies = false;  // See may_be_arriving().
  std::string spared_save{};
};

// Removes the files of saves other than the current one, and returns them. It ends a save that is
// under way unless `min_age` spares it. Throws, removing nothing, if the manifest is unreadable.
std::vector<FileInfo> remove_strays(const Location& directory, const StrayOptions& options = {});

// Throws InvalidArgumentError if a step beside the checkpoint is stored as a delta from it.
void check_is_no_base(const Location& directory);

// Removes the manifest, then all else that torchcairn wrote, then the directory if it is empty.
void delete_checkpoint(const Location& directory);

// The same for one save alone, with up to `threads` requests at a time. It finishes a deletion that
// has failed, and says whether there was anything. Throws ConflictError, removing nothing, if that
// is another save.
bool delete_save(const Location& directory, const std::string& save_id, size_t threads);

}  // namespace torchcairn
