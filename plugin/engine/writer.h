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

// What one data file will hold. The slices must outlive it.
struct FilePlan {
  struct Item {
    std::string name;
    DType dtype;
    const Shape* shape;
    const TensorSlice* slice;  // Null for an empty tensor, which only a plain file lists.
  };
  std::vector<Item> items{};
  std::string exposed_as{};

  // `slices` has one for each of the file's tensors that is not empty.
  static FilePlan of(const PlainFile& file, const std::vector<TensorSlice>& slices);
};

// Writes one rank's data files.
class DataWriter {
 public:
  DataWriter(Location directory, std::string save_id, int rank, IoOptions options);

  // Adds files of about equal size, which hold these pieces alone.
  void share_out(const std::vector<TensorSlice>& pieces, std::vector<FilePlan>& files) const;
  // Writes and syncs them, on several threads.
  void write(std::vector<FilePlan> files);

  // How many files share_out() makes of so many bytes.
  size_t file_count_for(uint64_t bytes) const;

  // Adopts a finished file of another save by a hard link, and says whether that worked.
  bool link(const Location& existing, DataFile file, std::vector<Piece> pieces);

  // For pieces that were searched, and are linked instead of written.
  void note_non_finite(const NonFinite& found) { found.add_to(report_.non_finite); }

  // Removes all that this writer made, as far as it can.
  void discard() noexcept;

  Report take_report() { return std::move(report_); }
  const Workload& workload() const { return workload_; }

 private:
  // Its result lists no file.
  Report write_file(uint32_t index, FilePlan plan);

  Location directory_;
  std::string save_id_;
  int rank_;
  IoOptions options_;
  Workload workload_;
  Report report_;
};

}  // namespace torchcairn
