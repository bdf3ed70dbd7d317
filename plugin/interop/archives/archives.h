// The formats whose tensors lie in zip records, beside a pickle or another description. Nothing
// that they name is looked up, compiled or run.
#pragma once

#include "interop/find.h"
#include "restore/source.h"

namespace torchcairn {

// `part` has one file, or those of all ranks. `as_saved` is as for normalise_keys().
std::shared_ptr<Source> open_archive(const Part& part, const std::vector<std::string>& as_saved);

}  // namespace torchcairn
