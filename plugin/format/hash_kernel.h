// XXH3-128, compiled once for each instruction set. Nothing inline may be defined here: the linker
// could pick a copy that this processor cannot run.
#pragma once

#include <cstddef>

namespace torchcairn {

constexpr size_t kHashStateBytes = 640;
constexpr size_t kHashStateAlignment = 64;

// Each `out` takes 16 bytes, in XXH3's canonical order.
struct HashKernel {
  void (*hash)(const void* data, size_t size, void* out);
  void (*reset)(void* state);
  void (*update)(void* state, const void* data, size_t size);
  void (*digest)(const void* state, void* out);
};

extern const HashKernel kBaselineHashKernel;
extern const HashKernel kAvx2HashKernel;
extern const HashKernel kAvx512HashKernel;

}  // namespace torchcairn
