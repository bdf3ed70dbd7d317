// What the option store_as does to the dtypes of a save.
#pragma once

#include "live/live_state.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Sets the stored dtypes of the tensors, whatever their contents.
void narrow_dtypes(Graph& graph, const std::vector<KeyEntry>& entries,
                   const std::map<std::string, DType>& store_as);

// Gives the trait `too_large` to each tensor of which this rank has a finite number that narrowing
// would make infinite.
void mark_too_large(LiveState& state, const SaveOptions& options);

}  // namespace torchcairn
