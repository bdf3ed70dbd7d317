// The side of a round that every rank but rank 0 takes.
#pragma once

#include "group/channel.h"

namespace torchcairn {

// Sends what `offer` returns or throws, and returns the reply.
std::string follow_round(Channel& channel, Round round, const std::function<std::string()>& offer);

}  // namespace torchcairn
