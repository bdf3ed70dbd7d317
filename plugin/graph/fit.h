// When a saved tensor may go into a live one.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace torchcairn {

// Why it may not, as the reason of a mismatch.
std::optional<std::string> misfit(const TensorSpec& saved, const TensorSpec& live, bool cast);

// The same for the outline of a composite tensor, which has to be equal.
std::optional<std::string> composite_misfit(const Value& saved, const Value& live);

constexpr std::string_view kOtherSharding =
    "Its parts cannot be cut anew. Restore it on the mesh that saved it, or exclude it";

constexpr std::string_view kTieConflict =
    "it is tied to another live tensor, but their saved values differ";
constexpr std::string_view kMemoryConflict =
    "it shares memory with another live tensor or with itself, but the saved values differ there. "
    "Clone it first";
constexpr std::string_view kStaysOnMeta =
    "it is on the meta device and in no state dict, so it would stay there. Build the model under "
    "`with torchcairn.empty_parameters():` instead, or exclude it and make it yourself";
constexpr std::string_view kLeftOutOfSave =
    "it could not be stored, so this step was saved without it. Exclude it, or take another "
    "step";

}  // namespace torchcairn
