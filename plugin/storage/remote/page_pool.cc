#include "storage/remote/page_pool.h"

#include <arrow/memory_pool.h>
#include <arrow/status.h>
#include <sys/mman.h>

#include <algorithm>

#include "base/limits.h"

namespace torchcairn {
namespace {

bool is_large(int64_t size) { return size >= int64_t{kMiB}; }

// Small buffers come from malloc. Pages are aligned enough for all that Arrow asks.
class PagePool final : public arrow::ProxyMemoryPool {
 public:
  PagePool() : ProxyMemoryPool(arrow::system_memory_pool()) {}

  arrow::Status Allocate(int64_t size, int64_t alignment, uint8_t** out) override {
    if (!is_large(size)) return ProxyMemoryPool::Allocate(size, alignment, out);
    void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return arrow::Status::OutOfMemory("cannot allocate ", size, " bytes");
    madvise(pages, size, MADV_HUGEPAGE);
    *out = static_cast<uint8_t*>(pages);
    return arrow::Status::OK();
  }

  arrow::Status Reallocate(int64_t old_size, int64_t new_size, int64_t alignment,
                           uint8_t** buffer) override {
    uint8_t* moved = nullptr;
    ARROW_RETURN_NOT_OK(Allocate(new_size, alignment, &moved));
    std::copy_n(*buffer, std::min(old_size, new_size), moved);
    Free(*buffer, old_size, alignment);
    *buffer = moved;
    return arrow::Status::OK();
  }

  void Free(uint8_t* buffer, int64_t size, int64_t alignment) override {
    if (is_large(size)) {
      munmap(buffer, size);
    } else {
      ProxyMemoryPool::Free(buffer, size, alignment);
    }
  }
};

}  // namespace

arrow::MemoryPool* page_pool() {
  static auto* pool = new PagePool();
  return pool;
}

}  // namespace torchcairn
