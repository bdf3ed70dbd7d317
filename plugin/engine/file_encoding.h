// The bytes of one data file: as safetensors or torch.save has them, or as deltas.
#pragma once

#include "engine/tensor_slice.h"
#include "format/records.h"

namespace torchcairn {

constexpr uint32_t kChunkSize = 64 * 1024;

// A data file that another library reads as its own: whole tensors, and nothing of torchcairn's.
struct ExposedFile {
  struct Tensor {
    TensorId id = kNoId;
    std::string name;
    DType dtype = DType::kUInt8;
    Shape shape;
  };
  std::string exposed_as;
  std::vector<Tensor> tensors;
};

// A piece as its difference from an earlier one. See format/deltas.h.
struct EncodedPiece {
  struct Block {
    std::string_view hash;
    Bytes payload;
  };
  const TensorSlice* slice = nullptr;
  std::vector<Block> blocks{};

  // The size in a file.
  uint64_t bytes() const;
};

// What one data file will hold. The slices must outlive it.
struct FilePlan {
  struct Item {
    std::string name;
    DType dtype;
    const Shape* shape;
    const TensorSlice* slice;  // Null for an empty tensor, which only an exposed file lists.
  };
  std::vector<Item> items{};
  std::string exposed_as{};
  // With a pickle it is a torch.save file, whose storages are the items.
  std::string_view pickle{};
  Summary summary{};
  // With these it is a delta file, and has no items.
  std::span<const EncodedPiece> encoded{};

  // `slices` has one for each of the file's tensors that is not empty.
  static FilePlan of(const ExposedFile& file, const std::vector<TensorSlice>& slices);
};

// Passes the file to `stream`, and flushes that. The report has this one file, without its name.
Report encode_file(FilePlan plan, SliceStream& stream,
                   const std::function<void(const TensorSlice&)>& on_end = {});

}  // namespace torchcairn
