#include "storage/temporary_directory.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "base/log.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {

TemporaryDirectory::TemporaryDirectory() {
  std::error_code error;
  private_parent_ = std::filesystem::temp_directory_path(error) / "torchcairn-XXXXXX";
  if (!error && mkdtemp(private_parent_.data()) == nullptr)
    error = {errno, std::generic_category()};
  path_ = private_parent_ + "/files";
  if (!error && !std::filesystem::create_directory(path_, error)) rmdir(private_parent_.c_str());
  if (error) {
    throw StorageError(
        formatted("cannot make a temporary directory: {}. Set TMPDIR", error.message()));
  }
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code error;
  std::filesystem::remove_all(private_parent_, error);
  if (error)
    log_warning(formatted("cannot remove {}: {}", quote(private_parent_), error.message()));
}

}  // namespace torchcairn
