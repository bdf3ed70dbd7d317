// A tensor as PyTorch stores it: a view of a record, with any offset and strides.
#pragma once

#include <functional>

#include "engine/array.h"
#include "engine/scratch.h"
#include "interop/archives/zip.h"
#include "layout/sharding.h"

namespace torchcairn::archives {

// A file, and an offset in it.
using RecordId = std::pair<uint32_t, uint64_t>;
inline RecordId id_of(const zip::Record& record) { return {record.file, record.offset}; }

struct View {
  std::optional<zip::Record> record{};
  DType dtype = DType::kUInt8;
  int64_t offset = 0;  // In elements, like the strides.
  Shape shape{};
  Shape strides{};
  bool is_big_endian = false;
  std::string literal{};  // The bytes of a tensor that has no record.

  // Whether the view is well-formed and within its record, as the other methods assume.
  bool is_valid() const;
  // Whether its record has it just as a dense array in memory would.
  bool is_dense() const;
};

// Fills the bytes from an offset into the view's record.
using RecordReader = std::function<void(uint64_t, MutableBytes)>;

// Copies a block of the view into `array`, through at most `window` bytes of `scratch`.
void gather(const View& view, const RecordReader& read, const Block& block, Array& array,
            Scratch& scratch, size_t window);

}  // namespace torchcairn::archives
