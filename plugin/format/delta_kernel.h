// The hot loops of deltas, compiled once for each instruction set. Nothing inline may be defined
// here: the linker could pick a copy that this processor cannot run.
//
// A mask has a bit for each element, in words of 64. The bits past the last element are zero.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchcairn {

// How to read a dtype's bytes as unsigned integers, and where the exponent lies in those.
struct ElementBits {
  unsigned width;  // In bytes: 1, 2, 4 or 8.
  unsigned exponent_shift;
  unsigned exponent_mask;  // Zero if it has none.
};

// An element's class is its exponent less the `lowest`, cut to fit this many bits.
constexpr unsigned kClassBits = 4;

struct DeltaKernel {
  // Copies `fresh` over `held`, sets `changed` to the mask of what differed, and puts those
  // elements' old values into `olds`, which has room for 64 more than `most`. Returns their number.
  // Once that passes `most`, it keeps no more of them.
  size_t (*overwrite)(unsigned width, void* held, const void* fresh, size_t count, size_t most,
                      uint64_t* changed, void* olds);
  // The reverse: copies `data` to `out`, with `olds` where `changed` says.
  void (*put_back)(unsigned width, void* out, const void* data, size_t count,
                   const uint64_t* changed, const void* olds);
  // Sets kClassBits masks, one after the other, to the bits of each element's class.
  void (*classify)(ElementBits bits, unsigned lowest, const void* data, size_t count,
                   uint64_t* planes);
  // For each changed member of a class: its position, and how many unchanged members came since the
  // last. Returns their number.
  size_t (*find_changed)(const uint64_t* planes, size_t count, unsigned of_class,
                         const uint64_t* changed, uint32_t* positions, uint32_t* gaps);
  // Turns such gaps into positions. Says whether the class has that many members.
  bool (*locate_gaps)(const uint64_t* planes, size_t count, unsigned of_class, uint32_t* gaps,
                      size_t gap_count);
};

extern const DeltaKernel kBaselineDeltaKernel;
extern const DeltaKernel kAvx2DeltaKernel;
extern const DeltaKernel kAvx512DeltaKernel;

// The best that this processor can run.
const DeltaKernel& delta_kernel();

}  // namespace torchcairn
