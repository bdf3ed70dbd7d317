// TorchScript's values as States, and back.
#pragma once

#include <ATen/core/ivalue.h>

#include "torchcairn/traits.h"

namespace torchcairn {

// Its plain values are constants.
State state_from_script(const c10::IValue& value);

// Nothing unless it is None, a bool, a number or a string.
std::optional<Value> plain_value(const c10::IValue& value);

// Throws UnsupportedError unless it is None, a bool, a number or a string.
c10::IValue script_value(const Value& value);

// A new value of `type`. Throws MismatchError.
c10::IValue script_value_as(const c10::TypePtr& type, const State& saved);

}  // namespace torchcairn
