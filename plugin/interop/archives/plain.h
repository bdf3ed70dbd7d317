// Pickled plain data as values, of the types that the Python package gives them in a save.
#pragma once

#include "interop/archives/contents.h"
#include "interop/archives/pickle.h"

namespace torchcairn::archives {

// Nothing unless it is plain all through.
std::optional<Value> plain_value(Contents& contents, const Item& item);

}  // namespace torchcairn::archives
