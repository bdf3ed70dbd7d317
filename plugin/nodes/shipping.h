// Files from one rank's node to another's.
#pragma once

#include "group/operation.h"
#include "storage/location.h"
#include "torchcairn/transport.h"

namespace torchcairn {

struct Shipment {
  int from = 0;
  int to = 0;
  std::string name;  // Relative to the directory, at both ends.
  uint64_t size = 0;
};
using Shipments = std::vector<Shipment>;

// Carries out one batch after the other, a round for each, until rank 0's `next_batch` gives an
// empty one. It leaves the operation's last round to the caller.
//
// A file that arrives replaces any of its name, and is durable. After a failure it may be short, or
// hold other bytes: the checksums of whoever reads it will say so.
void ship_files(GroupOperation& operation, const std::shared_ptr<Transport>& transport,
                const Location& directory, const std::function<Shipments()>& next_batch);

}  // namespace torchcairn
