#pragma once

#include "torchcairn/export.h"
#include "torchcairn/file_system.h"

namespace torchcairn {

// Carries a manager's files from one node to another. See process_group_transport() in
// distributed.h. Ranks are numbered as in the manager's group.
//
// Methods are called from torchcairn's own threads, several at a time. Each send() meets one
// receive() of the same size and tag, in order. Neither needs a timeout: when a peer falls silent,
// torchcairn leaves the call behind, and keeps the transport and `data` alive until it returns.
// What they throw becomes a GroupError.
class TORCHCAIRN_API Transport {
 public:
  virtual ~Transport() = default;

  // The caller may reuse `data` when this returns.
  virtual void send(Bytes data, int to, int tag) = 0;
  virtual void receive(MutableBytes data, int from, int tag) = 0;
};

}  // namespace torchcairn
