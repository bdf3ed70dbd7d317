// The files of a run that belong to no checkpoint, such as its logs.
#pragma once

#include "format/records.h"
#include "storage/location.h"

namespace torchcairn {

enum class FileCopyState : uint8_t {
  kAbsent,
  kSame,
  kShorter,  // The copy is the start of the original, which has grown.
  kOlder,
  kNewer,
};

// How the file at `copy`, if any, stands to `original`, of which `info` is.
FileCopyState state_of_copy(const Location& original, const FileInfo& info, const Location& copy);

// Atomically, and on a disk with the original's time. It passes over one that is gone.
void replace_with_copy(const Location& original, const Location& copy);

// People edit the exposed copy of a configuration. This takes such edits from one checkpoint to its
// copy, unless that has its own.
void carry_edits(const Location& original, const Location& copy, const FileTable& table);

}  // namespace torchcairn
