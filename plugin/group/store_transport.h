#pragma once

#include <memory>

#include "torchcairn/group.h"
#include "torchcairn/transport.h"

namespace torchcairn {

// For a group that has nothing but its store, whose host then carries every byte. A cancelled task
// stops waiting.
std::shared_ptr<Transport> store_transport(std::shared_ptr<Group> group);

}  // namespace torchcairn
