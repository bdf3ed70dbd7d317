// Checkpoints that the Python package has unpickled, with their tensors mapped into memory.
#pragma once

#include "checkpoint/live_state.h"
#include "checkpoint/source.h"
#include "interop/formats.h"
#include "storage/local_copy.h"

namespace torchcairn {

// A box of a tensor, in a mapped file that nothing writes to. The ids are those of the described
// state.
struct Chunk {
  TensorId whole = kNoId;  // Has the shape and the dtype. It may be `data` itself.
  Shape origin{};
  TensorId data = kNoId;
  TensorId stored_bytes = kNoId;  // All that `crc` covers.
  uint32_t crc = 0;               // Zero if the writer computed none.
  std::string file{};
  // If what is mapped is a copy: that, and where `stored_bytes` start in it.
  std::shared_ptr<LocalCopy> copy{};
  uint64_t offset = 0;
};

struct Unpickled {
  LiveState state;
  std::vector<Chunk> chunks;
  Omissions unreadable;
  bool has_stand_ins = false;  // Whether the state has a value at each unreadable key.
};

// A chunk is fetched and checked when it is first needed, so each rank reads only its share of the
// files. Throws CorruptionError unless the chunks make whole tensors.
std::shared_ptr<Source> chunked_source(std::string path, Format format, Unpickled unpickled);

}  // namespace torchcairn
