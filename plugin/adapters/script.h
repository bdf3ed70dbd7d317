// TorchScript's modules and containers as a State.
#pragma once

#include <ATen/core/ivalue.h>

#include "torchcairn/state.h"

namespace torchcairn {

// Its plain values are constants.
State state_from_script(const c10::IValue& value);

// Nothing unless it is None, a bool, a number or a string.
std::optional<Value> plain_value(const c10::IValue& value);

// Throws UnsupportedError unless it is None, a bool, a number or a string.
c10::IValue script_value(const Value& value);

// Throws UnsupportedError if a checkpoint of the module would lack its weights, and warns of other
// tensors that it would lack. Describing a module does this too.
void check_script_module(const c10::intrusive_ptr<c10::ivalue::Object>& module,
                         const std::string& key);

}  // namespace torchcairn
