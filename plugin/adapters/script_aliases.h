// What the attributes of a TorchScript module share: a list, or the memory of a tensor.
//
// A restore gives each attribute a new value, after which they have to be joined again.
#pragma once

#include <ATen/core/ivalue.h>

#include <set>

#include "torchcairn/value.h"

namespace torchcairn {

// A dict from the path of an attribute, or of an item in one, to what it is an alias of. It has
// those that a restore would part, which replaces the attributes at the paths in `replaced`.
Value script_aliases(const c10::intrusive_ptr<c10::ivalue::Object>& module,
                     const std::set<std::string>& replaced);

// Passes over those that do not fit the module, which keep the values that they have.
void join_script_aliases(const c10::intrusive_ptr<c10::ivalue::Object>& module,
                         const Value& aliases);

}  // namespace torchcairn
