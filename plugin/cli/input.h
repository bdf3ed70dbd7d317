// From the paths that a user gives to what they hold.
#pragma once

#include "cli/commands.h"
#include "graph/choice.h"
#include "interop/open.h"

namespace torchcairn::cli {

// Throws NotFoundError, or InvalidArgumentError for a file.
Location existing_directory(const std::string& path);

// For commands that go through all checkpoints of a run, whatever their names are. It has no steps
// if `location` is not a run.
History survey_loosely(const Location& location);
// The paths of those, oldest first.
std::vector<std::string> checkpoints_of_run(const Location& location);

// "delta from 3, 1.6% changed", or "anchor, 1.6% changed". Empty for any other checkpoint.
std::string delta_text(const Summary& summary);

// The absolute path of a checkpoint. The user is told which one a run stands for.
std::string checkpoint_at(const Address& address);

// The step of a command that reads one checkpoint.
Address only_address(const std::string& path, const Common& common);

KeyChoice key_choice(const Common& common);

// An open checkpoint of any format, which pruning cannot take away.
class Input {
 public:
  Input(const Address& address, const Common& common);

  const std::string& path() const { return path_; }
  Format format() const { return format_; }
  Source& source() const { return *source_; }
  // What the options choose of its graph.
  Graph part(const Common& common) const {
    return chosen_part(source_->graph(), key_choice(common).resolved(source_->graph()));
  }

 private:
  std::string path_;
  Format format_{};
  std::shared_ptr<Source> source_;
};

}  // namespace torchcairn::cli
