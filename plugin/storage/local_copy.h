#pragma once

#include <mutex>

#include "storage/location.h"
#include "storage/temporary_directory.h"

namespace torchcairn {

// A local file that stands for one at a URL, for readers that need a path or a mapping. It has the
// same size, but only the stretches that were fetched take room. It is removed with this object.
// Thread-safe.
class LocalCopy {
 public:
  // Throws NotFoundError.
  explicit LocalCopy(const Location& remote);

  const std::string& path() const { return path_; }
  // Fetches what is not here yet of this stretch, which may reach past the end.
  void fetch(uint64_t offset, uint64_t size);

 private:
  void copy_blocks(size_t first, size_t end) const;

  Location remote_;
  std::unique_ptr<ReadableFile> file_;
  TemporaryDirectory directory_;
  std::string path_ = directory_ / "copy";
  std::mutex mutex_;
  std::vector<bool> is_here_;  // By block.
};

}  // namespace torchcairn
