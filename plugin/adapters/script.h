// A TorchScript module as a State: its parameters, its buffers, and the attributes that it changes.
#pragma once

#include <ATen/core/ivalue.h>

#include "torchcairn/state.h"

namespace torchcairn {

// What a module keeps beside its state dict.
struct ScriptExtras {
  // The annexes by their keys within the module, in the order in which they are restored.
  c10::impl::GenericDict annexes{c10::StringType::get(), c10::AnyType::get()};
  std::vector<std::string> buffers;  // Only if a method replaces them, so their shapes may vary.
};

// Throws UnsupportedError if a checkpoint of the module would lack its weights, and warns of other
// tensors that it would lack. Describing a module does this too.
ScriptExtras script_extras(const c10::intrusive_ptr<c10::ivalue::Object>& module,
                           const std::string& key, bool is_restoring);
void restore_script_annex(const c10::intrusive_ptr<c10::ivalue::Object>& module,
                          const std::string& name, const State& saved);

}  // namespace torchcairn
