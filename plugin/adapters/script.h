// A TorchScript module as a State: its parameters, its buffers, and the attributes that it changes.
#pragma once

#include <ATen/core/ivalue.h>

namespace torchcairn {

// The annex in which a module, or one within it, has the attributes that its methods change.
constexpr std::string_view kAssignedName = "_assigned";

// By their paths within the module.
struct AssignedNames {
  std::vector<std::string> attributes;
  std::vector<std::string> buffers;  // Those that a method replaces, so that their shapes may vary.
};

// Throws UnsupportedError if a checkpoint of the module would lack its weights, and warns of other
// tensors that it would lack. Describing a module does this too.
AssignedNames check_script_module(const c10::intrusive_ptr<c10::ivalue::Object>& module,
                                  const std::string& key);

}  // namespace torchcairn
