// From what a user names, which may be a whole run, to one checkpoint.
#pragma once

#include "run/history.h"

namespace torchcairn {

struct Address {
  std::string path;
  std::string step = "latest";  // Or "best", or a number. Only "latest" suits what is not a run.
  bool is_for_use = false;      // The weights are to be trained or served, and not only looked at.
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
// NotFoundError if there is no such step, InvalidArgumentError for another word, and
// DivergenceError if the latest step is for use and has diverged.
Located locate(const Address& address);

// Pairs paths with steps: one for each, or several of one run, or one for all that are runs.
std::vector<Address> addresses_of(const std::vector<std::string>& paths,
                                  const std::vector<std::string>& steps);

}  // namespace torchcairn
