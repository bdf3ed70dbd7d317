// A run starts afresh only if its directory holds no earlier work.
#pragma once

#include "run/history.h"

namespace torchcairn {

// For a run that has no step to resume from. Throws if something there may have been meant to be
// one, and says what to do.
void check_fresh_start(const Location& directory, const History& history);

// For a run that goes on from `resumed`: warns of further steps that cannot be read yet.
void warn_of_unfinished_steps(const Location& directory, const History& history,
                              const Position& resumed);

// A sentence about checkpoints there that have other names or another format, with a way to resume
// from them. Nothing if there is none.
std::optional<std::string> other_checkpoints_in(const Location& directory);

}  // namespace torchcairn
