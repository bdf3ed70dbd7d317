#include "run/bases.h"

#include "format/deltas.h"

namespace torchcairn {

Bases::Bases(std::span<const Step> steps) {
  for (const Step& step : steps) {
    if (step.readable) by_name_[step.name] = &step;
  }
}

const Step* Bases::of(const Step& step) const {
  const std::optional<DeltaSummary>& delta = step.summary.delta;
  if (!delta || !delta->is_needed) return nullptr;
  const auto found = by_name_.find(delta->base_name);
  return found != by_name_.end() && found->second->summary.identity() == delta->base_id
             ? found->second
             : nullptr;
}

std::vector<const Step*> Bases::chain_of(const Step& step) const {
  std::vector<const Step*> chain;
  for (const Step* link = &step; link != nullptr && chain.size() <= kMaxChainLength;
       link = of(*link))
    chain.push_back(link);
  return chain;
}

}  // namespace torchcairn
