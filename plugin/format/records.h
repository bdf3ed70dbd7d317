// What manifests hold and ranks exchange, as plain structs.
#pragma once

#include <array>
#include <map>

#include "format/summary.h"
#include "graph/graph.h"

namespace torchcairn {

// A box of a tensor, stored in row-major order unless is_in_memory_order().
struct Piece {
  TensorId tensor = kNoId;
  Box box{};
  uint32_t file = 0;
  // In a delta file, these count its decoded bytes and its blocks.
  uint64_t offset = 0;
  uint64_t first_chunk = 0;  // A position in the file's table of chunk hashes.
};

struct DataFile {
  std::string name;
  uint64_t size = 0;
  uint64_t header_size = 0;
  std::string header_hash;
  uint64_t table_offset = 0;
  std::string table_hash;
  uint32_t chunk_size = 0;
  // For an exposed file: its other name, and the table that it has no room for.
  std::string exposed_as{};
  std::string table{};
  // For a torch.save file, of what lies between and after its pieces. See frame_hash_of().
  std::string frame_hash{};
  uint64_t block_count = 0;  // Of a delta file. See format/deltas.h.

  bool is_delta() const { return block_count > 0; }
  // Equal for files with the same bytes, unless they are torch.save files.
  std::string contents() const { return header_hash + table_hash; }
  bool is_torch_file() const { return !frame_hash.empty(); }
  uint64_t table_size() const { return exposed_as.empty() ? size - table_offset : table.size(); }
};

// A torch.save file has a tensor's elements as they lay in memory.
inline bool is_in_memory_order(const DataFile& file, const TensorSpec& spec) {
  return file.is_torch_file() && !spec.order.empty() && !is_row_major(spec.order);
}

struct AssetFile {
  std::string name;  // Relative to the save's assets directory.
  uint64_t size = 0;
  std::string hash;
  bool is_json = false;
};

struct FileTable {
  std::vector<DataFile> files;
  std::vector<AssetFile> assets;
  bool exposes_assets = false;
  std::vector<Piece> carried{};  // In an anchor: the deltas of pieces that are stored whole too.
};

struct Manifest {
  Summary summary;
  Graph graph;
  FileTable table;
  std::vector<std::vector<Piece>> pieces;  // For each tensor.
};

// A block of a tensor that a rank has in memory.
struct Holding {
  TensorId tensor = kNoId;  // In that rank's graph.
  Box box{};
  bool is_deferred = false;   // The tensor stays as it is until the snapshot has been taken.
  bool is_too_large = false;  // For the dtype that store_as names.
};

// A rank's first message in a save. Of the traits, `buffer` and `generator` travel with the graph.
struct Offer {
  Graph graph;
  std::vector<Holding> holdings;
};

// Part of a holding that a rank is to write.
struct Duty {
  uint32_t holding = 0;
  TensorId tensor = kNoId;  // In the checkpoint's graph.
  DType stored_dtype = DType::kUInt8;
  Box box{};
};

// When replicas are compared: before the call returns, or beside training.
enum Moment : uint8_t { kAtOnce, kDeferred, kMoments };

// A holding that other ranks have too. The checksums of all, each times its weight, add up to zero
// if the ranks agree.
struct Check {
  uint32_t holding = 0;
  uint64_t weight = 0;
};

// The coordinator's answer to an offer, or to checksums that differ.
struct Orders {
  std::string save_id{};
  std::vector<Duty> duties{};
  // Nothing for a moment at which no rank has anything to compare.
  std::array<std::optional<std::vector<Check>>, kMoments> checks{};
  std::vector<TensorId> replaced{};  // Earlier duties for these are void.
};

// What a rank has written. Its pieces count its own files.
struct Report {
  std::vector<DataFile> files;
  std::vector<Piece> pieces;
  std::optional<NonFinite> non_finite{};
  uint64_t shared_bytes = 0;  // Of files that it has taken over.
};

}  // namespace torchcairn
