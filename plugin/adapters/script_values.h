// TorchScript's values as States, and back.
#pragma once

#include <ATen/core/ivalue.h>

#include "torchcairn/traits.h"

namespace torchcairn {

// The state's plain values are constants.
State state_from_script(const c10::IValue& value);

// Nothing unless it is None, a bool, a number or a string.
std::optional<Value> plain_value(const c10::IValue& value);

// Throws UnsupportedError unless it is None, a bool, a number or a string.
c10::IValue script_value(const Value& value);

// A new value of `type`. Throws MismatchError.
c10::IValue script_value_as(const c10::TypePtr& type, const State& saved);

// A reader may not know a class or an enum of TorchScript's. So objects become dicts, members
// their values, and generators their states.
c10::IValue without_script_types(const c10::IValue& value);
// From Python, which cannot pass mixed containers: each comes as ("list", items) or as
// ("dict", names, items), all in tuples.
State state_from_tuples(const c10::IValue& value);

}  // namespace torchcairn
