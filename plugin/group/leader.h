// Rank 0's side of a round.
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

}  // namespace torchcairn
