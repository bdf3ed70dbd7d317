// What adapters write into a graph for matching to act on.
#pragma once

#include <algorithm>
#include <string_view>

#include "torchcairn/value.h"

namespace torchcairn {

// The type of a live receiver that takes all that was saved, annexes too, to write it back later.
constexpr std::string_view kCarrierType = "torchcairn.carrier";

// Among a module's versions, this stands at the path of a buffer that is not persistent.
// TorchScript and LibTorch know no such thing, so their twins of the module have it as a plain
// buffer. It is also the type of a live tensor on the meta device that no state dict shows.
constexpr std::string_view kTransient = "transient";

// The value of a record or an annex is a tuple if all its attributes were saved, apart from those
// that it names and has no child for. Earlier releases left some out without a trace.
inline bool lists_all_attributes(const Value& names) {
  return names.kind() == Value::Kind::kList && names.type() == "tuple";
}
inline bool lacked_attribute(const Value& names, const std::string& name) {
  return lists_all_attributes(names) && std::ranges::count(names.as_list(), Value(name)) == 0;
}

// A value that stands for what could not be described. It is the text of the error, if that is
// to be raised.
constexpr std::string_view kRefusedType = "torchcairn.refused";

// In a save, what a rank could have and has not, such as a parameter's slots. It is stored only if
// another rank has something there.
constexpr std::string_view kAbsentType = "torchcairn.absent";

// The type of a text that holds doubles as they lie in memory. It stands for a long list of them
// during a save, and is stored as that list.
constexpr std::string_view kPackedDoublesType = "torchcairn.doubles";

}  // namespace torchcairn
