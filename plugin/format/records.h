// What manifests hold and ranks exchange, as plain structs.
#pragma once

#include <map>

#include "format/summary.h"
#include "graph/graph.h"

namespace torchcairn {

// A box of a tensor, stored in row-major order.
struct Piece {
  TensorId tensor = kNoId;
  Box box{};
  uint32_t file = 0;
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
  // For a plain safetensors file: its other name, and the table that it has no room for.
  std::string exposed_as{};
  std::string table{};

  uint64_t table_size() const { return exposed_as.empty() ? size - table_offset : table.size(); }
};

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
  bool is_buffer = false;
  std::string digest{};  // Of its bytes or of samples of them, if it is to be compared.
};

// A rank's first message in a save.
struct Offer {
  Graph graph;
  std::vector<Holding> holdings;
  std::map<NodeId, std::string> generators{};  // A digest of the state of each that is untagged.
};

// Part of a holding that a rank is to write.
struct Duty {
  uint32_t holding = 0;
  TensorId tensor = kNoId;  // In the checkpoint's graph.
  DType stored_dtype = DType::kUInt8;
  Box box{};
};

// The coordinator's answer to an offer.
struct Orders {
  std::string save_id;
  std::vector<Duty> duties;
};

// What a rank has written. Its pieces count its own files.
struct Report {
  std::vector<DataFile> files;
  std::vector<Piece> pieces;
};

}  // namespace torchcairn
