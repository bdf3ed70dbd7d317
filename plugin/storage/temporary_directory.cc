#include "storage/temporary_directory.h"

#include <cstdlib>
#include <filesystem>

#include "base/log.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {

TemporaryDirectory::TemporaryDirectory() {
  std::error_code error;
  path_ = std::filesystem::temp_directory_path(error) / "torchcairn-XXXXXX";
  if (!error && mkdtemp(path_.data()) == nullptr) error = {errno, std::generic_category()};
  if (error) {
    throw StorageError(
        formatted("cannot make a temporary directory: {}. Set TMPDIR", error.message()));
  }
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code error;
  std::filesystem::remove_all(path_, error);
  if (error) log_warning(formatted("cannot remove {}: {}", quote(path_), error.message()));
}

}  // namespace torchcairn
