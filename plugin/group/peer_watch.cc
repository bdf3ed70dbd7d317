#include "group/peer_watch.h"

#include "base/text.h"

namespace torchcairn {

void PeerWatch::check(const std::vector<int>& peers, uint64_t progress) {
  throw_if_cancelled();
  const double now = waited_.seconds();
  if (std::exchange(progress_, progress) != progress) last_progress_ = now;
  if (now - last_look_ < channel_.beat_interval()) return;
  last_look_ = now;

  if (const std::optional<std::string> verdict = channel_.get(channel_.verdict_key()))
    Failure::decoded(std::string_view(*verdict).substr(verdict->starts_with(kGaveUp) ? 1 : 0))
        .raise();
  for (const int peer : peers) {
    Vitals& vitals = vitals_.try_emplace(peer, /*joined=*/true).first->second;
    vitals.hear(channel_.get(channel_.alive_key(peer)), now);
    if (vitals.silent_for(now) >= channel_.silence())
      channel_.fail_for_silence(formatted("rank {}", peer));
  }
  if (now - last_progress_ >= channel_.timeout()) {
    throw GroupError(
        formatted("no bytes went to or from rank {} in the {} for {} s. Check the network between "
                  "the nodes, or raise the timeout",
                  join(peers, " or "), channel_.topic(), channel_.timeout()));
  }
}

}  // namespace torchcairn
