// The data files of a finished checkpoint, for a later one that has the same.
#pragma once

#include "format/file_copy.h"
#include "format/manifest.h"

namespace torchcairn {

// Throws CorruptionError unless a listing of the checkpoint shows each file at its size, and none
// that was written after the manifest.
void check_untouched(const Location& checkpoint, std::span<const FileInfo> listing,
                     std::span<const DataFile> files);

// Thread-safe.
class EarlierFiles {
 public:
  EarlierFiles(Location checkpoint, const Manifest& manifest);
  // Nothing, with a warning, if it cannot be read.
  static std::optional<EarlierFiles> of(const Location& checkpoint);

  // Has the store make `place` a link to the file with these DataFile::contents(), or a copy of it.
  // Says whether it has. One that is damaged is not passed on, with a warning.
  bool pass_on(const std::string& contents, const Location& place) const;

  // Throws CorruptionError if any is damaged.
  void check_all() const;

 private:
  void check(const DataFile& file, const std::vector<Extent>& extents) const;

  Location checkpoint_;
  std::map<std::string, std::pair<DataFile, std::vector<Extent>>> by_contents_;
  std::vector<FileInfo> listing_;  // Only of an object store.
};

// What cannot be reused is written, so a failure is only logged.
void attempt_reuse(const std::function<void()>& work);

}  // namespace torchcairn
