#include "format/hash_kernel.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace torchcairn {

static_assert(sizeof(XXH3_state_t) <= kHashStateBytes &&
              alignof(XXH3_state_t) <= kHashStateAlignment);

namespace {

uint64_t or_of_sums(const void* data, size_t size, uint64_t mask, uint64_t addend) {
  using Words = uint64_t __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
  Words found{};
  for (size_t block = 0; block < size; block += kSearchBlockBytes) {
    Words sums{};
#pragma GCC unroll 16
    for (size_t offset = 0; offset < kSearchBlockBytes; offset += sizeof(Words)) {
      Words words;
      __builtin_memcpy(&words, static_cast<const char*>(data) + block + offset, sizeof(Words));
      sums |= (words & mask) + addend;
    }
    found |= sums;
  }
  uint64_t all = 0;
  for (size_t i = 0; i < sizeof(Words) / sizeof(uint64_t); ++i) all |= found[i];
  return all;
}

}  // namespace

// The build names the kernel, and picks the instruction set to match.
constinit const HashKernel TORCHCAIRN_KERNEL = {
    [](const void* data, size_t size, void* out) {
      XXH128_canonicalFromHash(static_cast<XXH128_canonical_t*>(out), XXH3_128bits(data, size));
    },
    [](void* state) { XXH3_128bits_reset(static_cast<XXH3_state_t*>(state)); },
    [](void* state, const void* data, size_t size) {
      XXH3_128bits_update(static_cast<XXH3_state_t*>(state), data, size);
    },
    [](const void* state, void* out) {
      XXH128_canonicalFromHash(static_cast<XXH128_canonical_t*>(out),
                               XXH3_128bits_digest(static_cast<const XXH3_state_t*>(state)));
    },
    or_of_sums,
};

}  // namespace torchcairn
