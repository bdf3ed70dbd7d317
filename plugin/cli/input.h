// From the paths that a user gives to what they hold.
#pragma once

#include "interop/open.h"
#include "manager/history.h"
#include "storage/temporary_directory.h"

namespace torchcairn::cli {

// Throws NotFoundError, or InvalidArgumentError for a file.
Location existing_directory(const std::string& path);

// The paths of a run's checkpoints, by position. Empty if `location` is not a run.
std::vector<std::string> checkpoints_of_run(const Location& location);

// The absolute path of a checkpoint. A run stands for its latest, which the user is told.
std::string checkpoint_at(const std::string& path);

// An open checkpoint of any format. One that needs Python is read from a temporary copy.
class Input {
 public:
  Input(const std::string& path, const IoOptions& options);

  const std::string& path() const { return path_; }
  Format format() const { return format_; }
  Source& source() const { return *source_; }

 private:
  std::string path_;
  Format format_;
  std::optional<TemporaryDirectory> copy_;
  std::shared_ptr<Source> source_;
};

}  // namespace torchcairn::cli
