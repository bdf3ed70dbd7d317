#pragma once

#include "engine/baseline.h"
#include "live/live_state.h"
#include "save/save_meter.h"
#include "save/save_target.h"

namespace torchcairn {

struct SaveRequest {
  std::string path;
  // Called on the saving thread. Under a group, what it throws is raised on every rank.
  // The state may have a sketch.
  std::function<LiveState()> describe;
  SaveOptions options{};

  bool checks_exclusions = true;  // A manager has done so when it opened.
  bool reuse = false;
  std::optional<Location> previous{};  // The checkpoint to reuse files of.
  // By default the directory at `path`. With another, `path` only names the save.
  std::shared_ptr<SaveTarget> target{};
  // With one, the target may have the save stored as its difference from the last that had it.
  std::shared_ptr<Baseline> baseline{};
  // Hears why an optional asset is left out, on the saving thread. By default that is a warning.
  std::function<void(std::string reason)> on_missed_asset{};
  std::shared_ptr<SaveMeter> meter = std::make_shared<SaveMeter>();
};

}  // namespace torchcairn
