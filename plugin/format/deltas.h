// Steps that are stored as their difference from the one before. See docs/internals/format.md.
//
// A delta file's data is a payload for each block of its pieces, and then an index with a row for
// each: the hash of the decoded block, and the size of its payload. A payload is empty if the block
// is the base's, the block itself if it is as large, and else a patch.
#pragma once

#include "format/hash.h"
#include "format/records.h"

namespace torchcairn {

// A piece is cut into blocks of this many bytes, and a shorter last one.
constexpr size_t kBlockSize = size_t{1} << 20U;
constexpr size_t kIndexRowSize = kHashSize + sizeof(uint32_t);
// How many steps a reader goes through, one the base of the other.
constexpr size_t kMaxChainLength = 64;

// A reader that starts from nothing reads a whole step, and at most 40% of that in deltas.
constexpr bool is_small_beside(uint64_t delta_bytes, uint64_t whole_bytes) {
  return 5 * delta_bytes <= 2 * whole_bytes;
}

// Whether the anchor carries the deltas of all the pieces that were compared.
bool carries_all(const Manifest& anchor);
// Makes such an anchor a step that needs its base, without the files that this spares.
void keep_only_deltas(Manifest& anchor);
// Makes an anchor a step like any other.
void drop_deltas(Manifest& anchor);

}  // namespace torchcairn
