#pragma once

#include "layout/box.h"
#include "restore/restore.h"

namespace torchcairn::test {

// An ArrayFactory. The memory is from the heap, where a sanitizer watches its ends.
inline std::shared_ptr<Array> new_host_array(DType dtype, const Shape& shape,
                                             Destination /*destination*/, const Array* /*model*/,
                                             const MemoryOrder& /*order*/ = {}) {
  struct Owner {
    std::vector<std::byte> memory;
    HostArray array;

    Owner(DType dtype, const Shape& shape)
        : memory(volume(shape) * element_size(dtype)), array(memory.data(), dtype, shape) {}
  };
  const auto owner = std::make_shared<Owner>(dtype, shape);
  return {owner, &owner->array};
}

}  // namespace torchcairn::test
