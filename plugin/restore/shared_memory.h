// Live tensors may share memory, as a buffer does with its views. A restore can fill them only if
// their saved values agree wherever they do.
#pragma once

#include "restore/restore.h"

namespace torchcairn {

// The live tensors that would not hold their saved values after the match's reads. It tries those
// that share memory on a copy of that memory, and changes none of them.
std::set<TensorId> find_clashes(const Match& match, const LiveState& live, Source& source,
                                const RestoreRequest& request);

}  // namespace torchcairn
