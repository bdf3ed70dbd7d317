#pragma once

#include <deque>

#include "engine/part.h"

namespace torchcairn {

// A copy of parts in host memory, so that their owners may change while they are written.
class Snapshot {
 public:
  // Points `parts` at room in `buffer`, which must outlive them. Copies nothing yet.
  Snapshot(std::vector<Part>& parts, Scratch& buffer, size_t threads);

  // Copies the parts that are steady, or those that are not. Throws ConflictError if one has
  // visibly changed since the constructor.
  void copy(bool steady);

 private:
  struct Original {
    Part part;
    int64_t version = 0;
  };

  std::vector<Original> originals_;
  std::deque<HostArray> copies_;
  size_t threads_;
};

}  // namespace torchcairn
