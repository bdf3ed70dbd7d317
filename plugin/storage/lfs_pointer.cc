#include "storage/lfs_pointer.h"

#include "base/limits.h"
#include "torchcairn/errors.h"

namespace torchcairn {

void refuse_lfs_pointer(const Location& location, const ReadableFile& file) {
  constexpr std::string_view kStart = "version https://git-lfs";
  if (file.size() > kKiB || read_range(file, 0, kStart.size()) != kStart) return;
  throw FormatError(location.quoted() + " is a Git LFS pointer. Fetch the file with git lfs pull");
}

}  // namespace torchcairn
