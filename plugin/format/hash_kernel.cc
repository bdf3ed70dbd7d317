#include "format/hash_kernel.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace torchcairn {

static_assert(sizeof(XXH3_state_t) <= kHashStateBytes &&
              alignof(XXH3_state_t) <= kHashStateAlignment);

// The build names the kernel, and picks the instruction set to match.
constinit const HashKernel TORCHCAIRN_HASH_KERNEL = {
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
};

}  // namespace torchcairn
