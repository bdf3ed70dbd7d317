#include "training/step_offer.h"

#include "format/assets.h"
#include "save/added_extras.h"

namespace torchcairn {

StepOffer StepOffer::after(const StepOffer& earlier) && {
  if (earlier.step != step) return std::move(*this);
  StepOffer sum = earlier;
  for (const auto& [name, value] : metrics) sum.metrics[name] = value;
  for (auto& [name, asset] : extras.assets) lay_over(sum.extras.assets, name, std::move(asset));
  Value& metadata = sum.extras.metadata;
  if (metadata.is_dict() && extras.metadata.is_dict())
    metadata = joined_metadata(metadata, extras.metadata);
  else if (!extras.metadata.is_none())
    metadata = std::move(extras.metadata);
  return sum;
}

StepOffer StepOffer::postponed() && {
  for (auto& [name, asset] : extras.assets) asset.is_optional = true;
  return std::move(*this);
}

}  // namespace torchcairn
