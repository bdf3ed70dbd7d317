// The two sides of a round: rank 0 leads it, and the other ranks join it.
#pragma once

#include "group/channel.h"

namespace torchcairn {

struct LeaderSteps {
  std::function<void()> own;
  std::function<void(int rank, std::string_view message)> take;
  std::function<void()> decide;
  std::function<std::string(int rank)> reply;
  bool replies_differ;
};

void lead_round(Channel& channel, Round round, const LeaderSteps& steps);

// Erases the latest round's verdict once all ranks have read it.
void withdraw_last_verdict(Channel& channel) noexcept;

// Sends what `offer` returns or throws, and returns the reply.
std::string join_round(Channel& channel, Round round, const std::function<std::string()>& offer);

}  // namespace torchcairn
