// What adapters write into a graph for matching to act on.
#pragma once

#include <string_view>

namespace torchcairn {

// The type of a live receiver that takes all that was saved, annexes too, to write it back later.
constexpr std::string_view kCarrierType = "torchcairn.carrier";

// Among a module's versions, this stands at the path of a buffer that is not persistent.
// TorchScript and LibTorch know no such thing, so their twins of the module have it as a plain
// buffer.
constexpr std::string_view kTransient = "transient";

// The type of a text that holds doubles as they lie in memory. It stands for a long list of them
// during a save, and is stored as that list.
constexpr std::string_view kPackedDoublesType = "torchcairn.doubles";

}  // namespace torchcairn
