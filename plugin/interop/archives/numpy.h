// NumPy's arrays and numbers, in pickles and in .npz files.
#pragma once

#include "interop/archives/archive.h"
#include "interop/archives/contents.h"
#include "interop/archives/pickle.h"

namespace torchcairn::archives {

// For a pickled array of a dtype that PyTorch has.
std::optional<VertexId> add_numpy_tensor(Contents& contents, const Item& item,
                                         const std::string& key);
// For a pickled number, or an array of numbers or strings.
std::optional<Value> numpy_value(Contents& contents, const Item& item);

void read_npz(Contents& contents, Archive& archive);

}  // namespace torchcairn::archives
