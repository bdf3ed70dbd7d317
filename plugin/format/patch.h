// The difference between two versions of a block of elements. docs/internals/format.md has the
// encoding.
#pragma once

#include <memory>
#include <string>

#include "format/delta_kernel.h"
#include "torchcairn/dtype.h"
#include "torchcairn/file_system.h"

namespace torchcairn {

ElementBits element_bits(DType dtype);

// Each of these two keeps its buffers from one block to the next, and is for one thread at a time.

class PatchEncoder {
 public:
  PatchEncoder();
  ~PatchEncoder();
  PatchEncoder(const PatchEncoder&) = delete;
  PatchEncoder& operator=(const PatchEncoder&) = delete;

  // `changed` is the mask of the elements that differ, of which there is at least one.
  std::string encode(DType dtype, Bytes before, Bytes after, const uint64_t* changed);

 private:
  struct Buffers;
  std::unique_ptr<Buffers> buffers_;
};

class PatchDecoder {
 public:
  PatchDecoder();
  ~PatchDecoder();
  PatchDecoder(const PatchDecoder&) = delete;
  PatchDecoder& operator=(const PatchDecoder&) = delete;

  // Says whether the patch is well-formed for the block. If not, the block may hold anything. Its
  // work and its memory are bounded by the size of the block.
  bool apply(DType dtype, std::string_view patch, MutableBytes block);

 private:
  struct Buffers;
  std::unique_ptr<Buffers> buffers_;
};

}  // namespace torchcairn
