// Groups over torch.distributed. Both keep the store alive, and are thread-safe. A group opens a
// connection of its own to a TCPStore when it is first used, so make it once and keep it.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>
#include <string>

#include "torchcairn/group.h"
#include "torchcairn/transport.h"

namespace c10d {
class Store;
}

namespace torchcairn {

// For ranks that share a TCPStore or a FileStore. Only keys under "torchcairn/" are used.
TORCHCAIRN_API std::shared_ptr<Group> store_group(c10::intrusive_ptr<c10d::Store> store, int rank,
                                                  int size);

// The process group that is registered under `name`, which is `group.group_name` in Python. Saves
// use only its store, so they never interleave with the collectives of training.
TORCHCAIRN_API std::shared_ptr<Group> process_group(const std::string& name);

// Sends by the CPU backend, such as gloo, of the process group that is registered under `name`, and
// keeps that backend alive. Make a group for this alone, and not the one that training uses. Throws
// InvalidArgumentError if there is no such group or backend.
TORCHCAIRN_API std::shared_ptr<Transport> process_group_transport(const std::string& name);

}  // namespace torchcairn
