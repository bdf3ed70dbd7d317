// The round in which the ranks agree on whether a save is stored as a difference.
#pragma once

#include "save/save_request.h"

namespace torchcairn {

// What one rank writes of a save's pieces.
struct DeltaOrders {
  bool writes_whole = true;
  std::vector<EncodedPiece> encoded{};
  std::optional<NonFinite> non_finite{};  // Of pieces that are not written whole.
  std::string to_reuse{};                 // See SaveTarget.
};

// `compare` gives this rank's delta. Only rank 0 has the `summary`, which gets the outcome.
DeltaOrders agree_on_delta(GroupOperation& operation, SaveTarget& target,
                           const std::function<Delta()>& compare, Summary* summary);

}  // namespace torchcairn
