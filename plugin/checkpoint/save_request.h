#pragma once

#include "checkpoint/live_state.h"
#include "checkpoint/save_target.h"

namespace torchcairn {

struct SaveRequest {
  std::string path;
  // Called on the saving thread. Under a group, what it throws is raised on every rank.
  std::function<LiveState()> describe;
  SaveOptions options{};

  std::shared_ptr<StepRecorder> recorder{};
  bool checks_exclusions = true;  // A manager has done so when it opened.
  bool reuse = false;
  std::optional<Location> previous{};  // The checkpoint to reuse files of.
  // Takes the place of a shared directory and its recorder. Then `path` only names the save.
  std::shared_ptr<SaveTarget> target{};
};

}  // namespace torchcairn
