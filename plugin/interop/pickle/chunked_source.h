// Checkpoints that the Python package has unpickled, with their tensors mapped into memory.
#pragma once

#include "checkpoint/live_state.h"
#include "interop/omissions.h"
#include "interop/open.h"

namespace torchcairn {

// A box of a tensor that is stored in parts. The ids are those of the described state.
struct Chunk {
  TensorId whole = kNoId;  // Has the shape and the dtype, and no data.
  Shape origin{};
  TensorId data = kNoId;
  TensorId stored_bytes = kNoId;  // All that `crc` covers.
  uint32_t crc = 0;               // Zero if the writer computed none.
  std::string file{};
};

// A chunk is checked when it is first needed, so each rank reads only its share of the files.
// Throws CorruptionError unless the chunks make whole tensors.
std::shared_ptr<Source> chunked_source(std::string path, Format format, LiveState state,
                                       std::vector<Chunk> chunks, Omissions unreadable);

}  // namespace torchcairn
