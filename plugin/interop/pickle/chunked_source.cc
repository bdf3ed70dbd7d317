#include "interop/pickle/chunked_source.h"

#include <zlib.h>

#include "base/parallel.h"
#include "base/text.h"
#include "graph/keys.h"
#include "interop/foreign_source.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

class ChunkedSource final : public ForeignSource {
 public:
  ChunkedSource(std::string path, Format format, LiveState state, std::vector<Chunk> chunks,
                Omissions unreadable)
      : ForeignSource(std::move(path)) {
    std::vector<std::vector<Tile>> by_whole(state.tensors.size());
    for (Chunk& chunk : chunks) {
      by_whole[chunk.whole].push_back(
          {{std::move(chunk.origin), state.graph.tensors[chunk.data].shape},
           chunk.data,
           chunk.crc == 0 ? nullptr : state.tensors[chunk.stored_bytes].array.get(),
           chunk.crc,
           std::move(chunk.file)});
    }
    graph_ = state.graph;
    for (const TensorId former : drop_unreachable(graph_)) {
      const TensorSpec& spec = state.graph.tensors[former];
      if (!spec.traits.unallocated) by_whole[former] = {{whole(spec.shape), former}};
      tiles_.push_back(std::move(by_whole[former]));
    }
    check_tiles(state.graph);
    for (TensorSpec& spec : graph_.tensors) spec.traits = {};
    for (Node& node : graph_.nodes) node.traits = {};
    memory_ = memory_source(this->path(), std::move(state));
    unreadable_ = std::move(unreadable);
    finish_opening(format == Format::kTorch ? "torch.save" : "torch.distributed.checkpoint");
  }

  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    const auto copies = std::make_shared<std::vector<ReadRequest>>();
    std::map<Tile*, std::string_view> unchecked;
    for (const ReadRequest& request : requests) {
      for (Tile& tile : tiles_[request.tensor]) {
        std::vector<Block> blocks = blocks_within(tile, request.blocks);
        if (blocks.empty()) continue;
        copies->push_back({tile.data, request.key, request.array, std::move(blocks)});
        if (tile.unchecked != nullptr) unchecked.emplace(&tile, request.key);
      }
    }
    const std::vector<std::pair<Tile*, std::string_view>> jobs(unchecked.begin(), unchecked.end());
    parallel_for(jobs.size(), Workload::plan(options, {}).threads,
                 [&](size_t i, size_t) { check_crc(*jobs[i].first, jobs[i].second); });
    return [copies, copy = memory_->prepare(*copies, options)] { copy(); };
  }

 private:
  struct Tile {
    Box box;
    TensorId data;                     // In `memory_`.
    const Array* unchecked = nullptr;  // The bytes that `crc` covers; null once checked.
    uint32_t crc = 0;
    std::string file{};
  };

  // The parts of `blocks` that the tile has, in its own coordinates.
  static std::vector<Block> blocks_within(const Tile& tile, const std::vector<Block>& blocks) {
    std::vector<Block> found;
    for (const Block& block : blocks) {
      const std::optional<Box> common = intersect(tile.box, block.box);
      if (!common) continue;
      found.push_back({translate(*common, tile.box.origin, whole(tile.box.shape).origin),
                       translate(*common, block.box.origin, block.local_origin).origin});
    }
    return found;
  }

  static void check_crc(Tile& tile, std::string_view key) {
    const HostView* view = tile.unchecked->host_view();
    const auto* bytes = view == nullptr ? nullptr : reinterpret_cast<const Bytef*>(view->data);
    if (crc32_z(0, bytes, volume(tile.unchecked->shape())) != tile.crc)
      throw CorruptionError(
          formatted("{} fails its checksum in {}", key_text(key), quote(tile.file)));
    tile.unchecked = nullptr;
  }

  void check_tiles(const Graph& described) const {
    const std::vector<KeyEntry> entries = walk_keys(graph_);
    check_keys_differ(graph_, entries);
    const auto keys = tensor_keys(graph_, entries);
    for (TensorId tensor = 0; tensor < tiles_.size(); ++tensor) {
      const TensorSpec& spec = graph_.tensors[tensor];
      if (!spec.traits.unallocated) continue;
      const std::string what =
          formatted("{} in {}", key_text(keys[tensor].value_or("")), quote(path()));
      if (tiles_[tensor].empty() && volume(spec.shape) > 0)
        throw CorruptionError(what + " was saved without data");
      std::vector<const Box*> boxes;
      for (const Tile& tile : tiles_[tensor]) {
        if (described.tensors[tile.data].dtype != spec.dtype)
          throw CorruptionError(what + " has parts of different dtypes");
        boxes.push_back(&tile.box);
      }
      check_tiling(spec.shape, boxes, what);
    }
  }

  std::vector<std::vector<Tile>> tiles_;  // For each tensor.
  std::shared_ptr<Source> memory_;
};

}  // namespace

std::shared_ptr<Source> chunked_source(std::string path, Format format, LiveState state,
                                       std::vector<Chunk> chunks, Omissions unreadable) {
  return std::make_shared<ChunkedSource>(std::move(path), format, std::move(state),
                                         std::move(chunks), std::move(unreadable));
}

}  // namespace torchcairn
