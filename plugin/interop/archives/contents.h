// The state in an archive, as its readers collect it.
#pragma once

#include "interop/archives/view.h"
#include "restore/source.h"

namespace torchcairn::archives {

// Where something lies in the state.
struct Place {
  std::string key{};
  size_t depth = 0;
};

// A box of a tensor, and where it is stored.
struct Tile {
  Box box;
  View view{};
  // If set, it gives the view, which is not looked up until it is needed. For any thread.
  std::function<View()> find{};
};

class Contents {
 public:
  // `stored_bytes` is the size of the files that describe the state.
  explicit Contents(uint64_t stored_bytes) : stored_bytes_(stored_bytes) {}

  Graph graph;
  std::vector<std::vector<Tile>> tiles;  // For each of its tensors.
  std::vector<zip::Record> records;      // All that a verification reads.
  std::string producer;
  bool has_unknown_classes = false;

  Omissions passed_over;  // Tensors that are no part of the state.
  Omissions asides;       // What is left out and needs no warning.

  // Readers call this for each step down. A pickle can share and contain itself, so it throws
  // UnsupportedError past the limits.
  Place enter(const Place& parent, std::string_view name);
  // The same, for bytes that they copy into keys and values, and into tensors.
  void spend(size_t bytes);
  void spend_on_literal(size_t bytes);

  VertexId add_module(std::string type_name);
  // Equal views are tied. Throws CorruptionError if it is not valid.
  VertexId add_view(View view, const std::string& key);
  // A tensor that the archive holds as a plain number.
  VertexId add_scalar(DType dtype, std::string bytes);
  VertexId add_tiled(DType dtype, Shape shape, std::vector<Tile> own_tiles);
  // For something that cannot be read, and that a restore must not pass over.
  VertexId add_stand_in(std::string reason);
  // The same for what torch.load might make, were its class allowed.
  VertexId add_unknown(std::string reason);

 private:
  VertexId add_whole(View view);

  std::map<std::tuple<RecordId, DType, int64_t, Shape, Shape>, TensorId> known_;
  uint64_t stored_bytes_;
  uint64_t steps_ = 0;
  uint64_t bytes_ = 0;
  uint64_t literal_bytes_ = 0;
};

}  // namespace torchcairn::archives
