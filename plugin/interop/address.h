// From what a user names, which may be a whole run, to one checkpoint.
#pragma once

#include "run/history.h"

namespace torchcairn {

// What the reader means to do. Beyond looking, the latest step has to be fit for that.
enum class Use : uint8_t { kLooking, kWeights, kResuming };

struct Address {
  std::string path;
  std::string step = "latest";  // Or "best", or a number. Only "latest" suits what is not a run.
  Use use = Use::kLooking;
};

struct Located {
  Location location;
  std::optional<Position> position{};  // If the address is that of a run.
};

// Whether `location` is a checkpoint of any format.
bool holds_a_model(const Location& location);

// Throws NotFoundError.
const Step& numbered_step_of(const History& history, const Location& run, int64_t step);

// The history has no steps if `location` is a checkpoint of ours, a file or nothing.
History survey_if_run(const Location& location);

// A trainer's directory that also holds a model stands for that, unless a step is named. Throws
// NotFoundError if there is no such step, and InvalidArgumentError for another word. Unless it is
// for looking, a latest step that has diverged is a DivergenceError. For resuming, one that the
// nodes may have gone past is an AlreadyExistsError.
Located locate(const Address& address);

// Pairs paths with steps: one for each, or several of one run, or one for all that are runs.
std::vector<Address> addresses_of(const std::vector<std::string>& paths,
                                  const std::vector<std::string>& steps);

}  // namespace torchcairn
