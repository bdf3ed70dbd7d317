// What the public ops and classes share. docs/reference/ops.md lists their schemas.
//
// Serialized models name these schemas, so one can only gain arguments at its end, with defaults.
#pragma once

#include <torch/library.h>

#include "torchcairn/group.h"

namespace torchcairn::ops {

using Keys = std::vector<std::string>;
using GroupName = std::optional<std::string>;

// Null for no name.
std::shared_ptr<Group> group_named(const GroupName& name);

// Defines an op that TorchScript never drops, folds, merges or reorders.
void define(torch::Library& library, const char* schema, torch::CppFunction kernel);

template <typename Kernel>
void define(torch::Library& library, const char* schema, Kernel* kernel) {
  define(library, schema, torch::CppFunction(kernel));
}

}  // namespace torchcairn::ops
