// When a saved tensor may go into a live one.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace torchcairn {

// Why it may not, as the reason of a mismatch.
std::optional<std::string> misfit(const TensorSpec& saved, const TensorSpec& live, bool cast);

// The same for the outline of a composite tensor, which has to be equal.
std::optional<std::string> composite_misfit(const Value& saved, const Value& live);

constexpr std::string_view kTagAdvice =
    "If they are meant to differ, wrap them in torchcairn.PerRank, or describe them with Sharded";
constexpr std::string_view kOtherSharding =
    "Its parts cannot be cut anew. Restore it on the mesh that saved it, or exclude it";

constexpr std::string_view kTieConflict =
    "it is tied to another live tensor, but their saved values differ";

}  // namespace torchcairn
