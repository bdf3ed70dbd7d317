#pragma once

#include <deque>

#include "engine/held_files.h"
#include "storage/location.h"
#include "storage/temporary_directory.h"

namespace torchcairn {

// The files of a checkpoint in another library's format, by number. Thread-safe.
class FileSet final : public PieceFiles {
 public:
  explicit FileSet(FileSystemTraits traits) : traits_(traits) {}

  // Throws CorruptionError if it is missing.
  uint32_t add(const Location& file);
  // A file under $TMPDIR that lasts as long as this does. Messages give it the name of `original`.
  uint32_t add_scratch(uint32_t original, const std::function<void(WritableFile&)>& fill);
  uint64_t size_of(uint32_t file) const { return at(file).size; }
  bool is_remote(uint32_t file) const { return !at(file).location.path().starts_with('/'); }

  FileSystemTraits traits() const override { return traits_; }
  std::string path(uint32_t file) const override { return at(file).name; }
  uint32_t chunk_size(uint32_t /*file*/) const override { return 0; }
  std::shared_ptr<const OpenFile> open(uint32_t file) override;

 private:
  struct File {
    Location location;
    std::string name;
    uint64_t size = 0;
  };

  uint32_t add_as(const Location& file, std::string name);
  const File& at(uint32_t file) const;

  FileSystemTraits traits_;
  mutable std::mutex mutex_;
  std::deque<File> files_;
  std::optional<TemporaryDirectory> scratch_;
  size_t scratch_count_ = 0;
  HeldFiles held_;
};

// All of a file that describes a checkpoint. Throws CorruptionError if it is absurdly large.
std::string read_description(const Location& file);

}  // namespace torchcairn
