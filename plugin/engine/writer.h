// Slices to data files.
#pragma once

#include "engine/file_encoding.h"
#include "format/names.h"
#include "storage/location.h"

namespace torchcairn {

// Cuts slices into the pieces that are stored. The cuts depend on nothing but each slice itself, so
// an unchanged tensor is cut the same way in every save.
std::vector<TensorSlice> cut_into_pieces(std::vector<TensorSlice> slices);

// Writes one rank's data files.
class DataWriter {
 public:
  DataWriter(Location directory, std::string save_id, int rank, IoOptions options,
             std::string_view suffix = kDataSuffix);

  // For a save that has one file alone.
  void divert_to(Location place) { only_place_ = std::move(place); }

  // Adds files of about equal size, which hold these pieces alone.
  void share_out(const std::vector<TensorSlice>& pieces, std::vector<FilePlan>& files) const;
  void share_out(std::span<const EncodedPiece> pieces, std::vector<FilePlan>& files) const;
  // Writes and syncs them, on several threads.
  void write(std::vector<FilePlan> files);

  // How many files share_out() makes of so many bytes.
  size_t file_count_for(uint64_t bytes) const;

  // A place that is no other file's, for one that another save has finished. It may stay empty.
  Location next_place();
  void adopt(const Location& place, DataFile file, std::vector<Piece> pieces);

  // For pieces that were searched, and are adopted or encoded instead of written.
  void note_non_finite(const NonFinite& found) { found.add_to(report_.non_finite); }

  // Removes all that this writer made, as far as it can.
  void discard() noexcept;

  Report take_report() { return std::move(report_); }
  const Workload& workload() const { return workload_; }

 private:
  template <typename Stored>
  std::vector<std::span<const Stored>> shares_of(std::span<const Stored> pieces) const;
  Report write_file(const std::string& name, FilePlan plan) const;

  Location directory_;
  std::string save_id_;
  int rank_;
  IoOptions options_;
  std::string suffix_;
  std::optional<Location> only_place_;
  Workload workload_;
  size_t names_used_ = 0;
  Report report_;
};

}  // namespace torchcairn
