// Pickled tensors, plain values and containers of them, as nodes.
#pragma once

#include "interop/libtorch/archive.h"
#include "interop/libtorch/contents.h"
#include "interop/libtorch/pickle.h"

namespace torchcairn::libtorch {

// Of any layout, also one that cannot be read.
bool is_tensor(const Item& item);

// Anything else, at any depth, gets a stand-in.
NodeId add_item(Contents& contents, const Archive& archive, const Item& item, const Place& place);

}  // namespace torchcairn::libtorch
