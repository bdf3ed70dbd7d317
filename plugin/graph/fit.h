// When a saved tensor may go into a live one.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace torchcairn {

// Why it may not, as the reason of a mismatch.
std::optional<std::string> misfit(const TensorSpec& saved, const TensorSpec& live, bool cast);

constexpr std::string_view kTieConflict =
    "it is tied to another live tensor, but their saved values differ";

}  // namespace torchcairn
