// XXH3-128 and the search for NaN, compiled once for each instruction set. Nothing inline may be
// defined here: the linker could pick a copy that this processor cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchcairn {

constexpr size_t kHashStateBytes = 640;
constexpr size_t kHashStateAlignment = 64;

constexpr size_t kSearchBlockBytes = 256;

// Each `out` takes 16 bytes, in XXH3's canonical order.
struct HashKernel {
  void (*hash)(const void* data, size_t size, void* out);
  void (*reset)(void* state);
  void (*update)(void* state, const void* data, size_t size);
  void (*digest)(const void* state, void* out);
  // All (word & mask) + addend, ored together. `size` is a multiple of kSearchBlockBytes.
  uint64_t (*or_of_sums)(const void* data, size_t size, uint64_t mask, uint64_t addend);
};

extern const HashKernel kBaselineHashKernel;
extern const HashKernel kAvx2HashKernel;
extern const HashKernel kAvx512HashKernel;

// The best that this processor can run.
const HashKernel& hash_kernel();

}  // namespace torchcairn
