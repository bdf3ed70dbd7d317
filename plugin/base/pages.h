#pragma once

#include <cstddef>
#include <memory>

namespace torchcairn {

using HostMemory = std::shared_ptr<std::byte>;

// Page-aligned and uninitialised. A forked child does not inherit it.
HostMemory allocate_pages(size_t size);

}  // namespace torchcairn
