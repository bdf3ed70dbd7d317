// Files that a checkpoint shows at its top under fixed names, for programs that know no manifest.
//
// They are further names or copies of its own files, and a restore never reads them.
//   1. Before the commit, each is made ready in <save id>-assets/.exposing/, and those of the
//      checkpoint that is being replaced are withdrawn.
//   2. After it, each is renamed into place, safetensors files last.
// So whoever finds a step 2 that a crash has cut short can finish it. An object store has no
// rename, and gets copies after the commit.
#pragma once

#include <functional>
#include <set>

#include "format/records.h"
#include "storage/location.h"

namespace torchcairn {

// People edit configurations in place, which through a link would damage the checkpoint.
constexpr uint64_t kLargestCopiedAsset = uint64_t{64} << 20U;

// Throws InvalidArgumentError if one is taken twice, or is a name of the checkpoint's own.
void check_exposed_names(const std::vector<std::string>& names);

// The top of a directory on a disk, as it was when a save was called for.
class EarlierTop {
 public:
  explicit EarlierTop(Location directory);

  // The files that others have written since. They are newer than the save's, however late that is.
  std::set<std::string> written_since() const;

 private:
  std::vector<FileInfo> list() const;

  Location directory_;
  std::vector<FileInfo> entries_;
};

// Runs `commit`, which makes `manifest` the directory's, between the two steps. If that throws, the
// old checkpoint's files are put back. A failure of step 2 is thrown, and leaves the new
// checkpoint. The files in `spared` stay as they are.
void commit_and_expose(const Location& directory, const Manifest& manifest,
                       const std::function<void()>& commit,
                       const std::set<std::string>& spared = {});

// Finishes step 2, and makes again what is missing. It leaves a file that somebody has edited,
// except weights on an object store. Several processes may call it at once. Throws what
// ManifestReader does. Those in `spared` stay away if somebody has deleted them.
void expose(const Location& directory, const std::set<std::string>& spared = {});

// Throws CorruptionError if a safetensors file on an object store differs from what it copies.
void check_exposed_weights(const Location& directory);

// The names at the top that no longer hold what they were made from.
std::vector<std::string> changed_exposed_files(const Location& directory);

// Removes them, safetensors files first. Does nothing unless there is a readable manifest, and with
// a `save_id` unless it is that save's.
void withdraw_exposed(const Location& directory, const std::optional<std::string>& save_id = {});

// Removes the entries that match one of the shell patterns and are no part of `manifest`'s
// checkpoint, nor `spared`. A failure is logged.
void remove_taken_over(const Location& directory, const Manifest& manifest,
                       const std::vector<std::string>& patterns,
                       const std::set<std::string>& spared);

}  // namespace torchcairn
