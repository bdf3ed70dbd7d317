// Slices to data files.
#pragma once

#include "engine/tensor_slice.h"
#include "format/records.h"
#include "storage/location.h"

namespace torchcairn {

constexpr uint32_t kChunkSize = 64 * 1024;

// Cuts slices into the pieces that are stored. The cuts depend on nothing but each slice itself, so
// an unchanged tensor is cut the same way in every save.
std::vector<TensorSlice> cut_into_pieces(std::vector<TensorSlice> slices);

// A data file that is an ordinary safetensors file: whole tensors, and nothing else.
struct PlainFile {
  struct Tensor {
    TensorId id = kNoId;
    std::string name;
    DType dtype = DType::kUInt8;
    Shape shape;
  };
  std::string exposed_as;
  std::vector<Tensor> tensors;
};

// Writes one rank's data files.
class DataWriter {
 public:
  DataWriter(Location directory, std::string save_id, int rank, IoOptions options);

  // Writes and syncs the pieces, on several threads. No file mixes pieces of different `batches`.
  // `plain_files` are filled from `whole_slices`, which has one for each tensor that is not empty.
  void write(const std::vector<std::vector<TensorSlice>>& batches,
             const std::vector<PlainFile>& plain_files = {},
             const std::vector<TensorSlice>& whole_slices = {});

  // How many files write() makes of a batch of this size.
  size_t file_count_for(uint64_t bytes) const;

  // Adopts a finished file of another save by a hard link, and says whether that worked.
  bool link(const Location& existing, DataFile file, std::vector<Piece> pieces);

  // Removes all that this writer made, as far as it can.
  void discard() noexcept;

  Report take_report() { return std::move(report_); }
  const Workload& workload() const { return workload_; }

 private:
  struct Contents;
  std::vector<Piece> write_file(uint32_t index, Contents contents);

  Location directory_;
  std::string save_id_;
  int rank_;
  IoOptions options_;
  Workload workload_;
  Report report_;
};

}  // namespace torchcairn
