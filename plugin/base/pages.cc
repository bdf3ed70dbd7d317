#include "base/pages.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {

HostMemory allocate_pages(size_t size) {
  size = std::max<size_t>(size, 1);
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED)
    throw CheckpointError(formatted("cannot allocate {} of memory", size_text(size)));
  madvise(pages, size, MADV_HUGEPAGE);
  // If forked DataLoader workers shared these pages, each write here would have to copy a page.
  madvise(pages, size, MADV_WIPEONFORK);
  return {static_cast<std::byte*>(pages), [size](std::byte* data) { munmap(data, size); }};
}

}  // namespace torchcairn
