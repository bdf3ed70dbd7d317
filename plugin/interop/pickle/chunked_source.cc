#include "interop/pickle/chunked_source.h"

#include <sys/mman.h>
#include <unistd.h>
#include <zlib.h>

#include <set>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "graph/keys.h"
#include "interop/foreign_source.h"
#include "layout/box.h"
#include "layout/box_index.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// How much of the files may be in this process's memory at once, for each thread.
constexpr uint64_t kMappedAtOnce = 16 * kMiB;

// Their contents come back from the file when they are touched again.
void release_pages(Bytes mapped) {
  const auto lead = reinterpret_cast<uintptr_t>(mapped.data()) % sysconf(_SC_PAGESIZE);
  if (!mapped.empty())  // NOLINTNEXTLINE(*-const-cast): the contents do not change.
    madvise(const_cast<std::byte*>(mapped.data()) - lead, mapped.size() + lead, MADV_DONTNEED);
}

Bytes bytes_in(const Array& array) {
  const HostView* view = array.host_view();
  return view == nullptr ? Bytes() : Bytes(view->data, volume(array.shape()));
}

std::string producer_of(Format format) {
  if (format == Format::kNumpy) return "numpy.savez";
  return format == Format::kTorch ? "torch.save" : "torch.distributed.checkpoint";
}

class ChunkedSource final : public ForeignSource {
 public:
  ChunkedSource(std::string path, Format format, Unpickled unpickled)
      : ForeignSource(std::move(path)), has_stand_ins_(unpickled.has_stand_ins) {
    LiveState& state = unpickled.state;
    std::vector<std::vector<Tile>> by_whole(state.tensors.size());
    std::map<const std::byte*, std::shared_ptr<Record>> records;
    for (Chunk& chunk : unpickled.chunks) {
      const Bytes bytes = bytes_in(*state.tensors[chunk.stored_bytes].array);
      std::shared_ptr<Record>& record = records[bytes.data()];
      if (!record) {
        record = std::make_shared<Record>(
            Record{bytes, chunk.crc, std::move(chunk.file), chunk.copy, chunk.offset});
      }
      if (chunk.whole == chunk.data) by_whole[chunk.whole].clear();  // Tied views are one tensor.
      by_whole[chunk.whole].push_back(
          {{std::move(chunk.origin), state.graph.tensors[chunk.data].shape}, chunk.data, record});
    }
    graph_ = state.graph;
    const std::vector<TensorId> former = drop_unreachable(graph_);
    for (const TensorId tensor : former) {
      const TensorSpec& spec = state.graph.tensors[tensor];
      if (!spec.traits.unallocated && by_whole[tensor].empty())
        by_whole[tensor] = {{whole(spec.shape), tensor}};
      tiles_.push_back(std::move(by_whole[tensor]));
    }
    check_tiles(state, former);
    for (TensorSpec& spec : graph_.tensors) spec.traits = {};
    for (Node& node : graph_.nodes) node.traits = {};
    memory_ = memory_source(this->path(), std::move(state));
    unreadable_ = has_stand_ins_ ? by_leaf(unpickled.unreadable) : std::move(unpickled.unreadable);
    finish_opening(producer_of(format));
  }

  Omissions stand_ins() const override { return has_stand_ins_ ? unreadable_ : Omissions(); }

  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    std::vector<Batch> batches(1);
    std::map<Record*, std::string_view> unchecked;
    for (const ReadRequest& request : requests) {
      const BoxIndex index = BoxIndex::of(request.blocks);
      for (const Tile& tile : tiles_[request.tensor]) {
        for (const Block& block : blocks_within(tile, request.blocks, index)) {
          add_copies(request, tile, block, batches);
          if (tile.record && !tile.record->is_checked)
            unchecked.emplace(tile.record.get(), request.key);
        }
      }
    }
    const std::vector<std::pair<Record*, std::string_view>> jobs(unchecked.begin(),
                                                                 unchecked.end());
    parallel_for(jobs.size(), std::min<size_t>(Workload::plan(options, {}).threads, 8),
                 [&](size_t i, size_t) { fetch_and_check(*jobs[i].first, jobs[i].second); });
    return [this, batches = std::move(batches), options] {
      for (const Batch& batch : batches) {
        throw_if_cancelled();
        memory_->read(batch.copies, options);
        for (const Record* record : batch.records) release_pages(record->bytes);
        if (options.progress) options.progress(batch.size);
      }
    };
  }

 private:
  // What one checksum covers.
  struct Record {
    Bytes bytes;
    uint32_t crc = 0;
    std::string file;
    std::shared_ptr<LocalCopy> copy;
    uint64_t offset = 0;
    bool is_checked = false;
  };
  struct Tile {
    Box box;
    TensorId data;                     // In `memory_`.
    std::shared_ptr<Record> record{};  // Null if it is not mapped.
  };
  struct Batch {
    std::vector<ReadRequest> copies;
    std::set<const Record*> records;
    uint64_t size = 0;
  };

  // A list of plain things is one value, so one stand-in spoils all of it.
  Omissions by_leaf(const Omissions& stand_ins) const {
    if (stand_ins.empty()) return {};
    std::set<std::string, std::less<>> keys;
    for (KeyEntry& entry : walk_keys(graph_)) keys.insert(std::move(entry.key));
    Omissions leaves;
    for (const auto& [inner, reason] : stand_ins) {
      std::string_view key = inner;
      while (!keys.contains(key)) key = parent_key(key);
      leaves.emplace(key, reason);
    }
    return leaves;
  }

  void add_copies(const ReadRequest& request, const Tile& tile, const Block& block,
                  std::vector<Batch>& batches) const {
    const size_t element = element_size(graph_.tensors[request.tensor].stored_dtype);
    for_each_slab(block.box, static_cast<int64_t>(kMappedAtOnce / element), [&](const Box& slab) {
      const uint64_t size = volume(slab.shape) * element;
      if (batches.back().size + size > kMappedAtOnce) batches.emplace_back();
      Batch& batch = batches.back();
      const Shape target = translate(slab, block.box.origin, block.local_origin).origin;
      batch.copies.push_back({tile.data, request.key, request.array, {{slab, target}}});
      if (tile.record) batch.records.insert(tile.record.get());
      batch.size += size;
    });
  }

  // The parts of `blocks` that the tile has, in its own coordinates.
  static std::vector<Block> blocks_within(const Tile& tile, const std::vector<Block>& blocks,
                                          const BoxIndex& index) {
    std::vector<Block> found;
    for (const size_t i : index.meeting(tile.box)) {
      const Block& block = blocks[i];
      const std::optional<Box> common = intersect(tile.box, block.box);
      if (!common) continue;
      found.push_back({translate(*common, tile.box.origin, whole(tile.box.shape).origin),
                       translate(*common, block.box.origin, block.local_origin).origin});
    }
    return found;
  }

  static void fetch_and_check(Record& record, std::string_view key) {
    if (record.copy) record.copy->fetch(record.offset, record.bytes.size());
    uLong crc = 0;
    for (size_t at = 0; record.crc != 0 && at < record.bytes.size(); at += kMappedAtOnce) {
      throw_if_cancelled();
      const Bytes part =
          record.bytes.subspan(at, std::min(kMappedAtOnce, record.bytes.size() - at));
      crc = crc32_z(crc, reinterpret_cast<const Bytef*>(part.data()), part.size());
      release_pages(part);
    }
    if (crc != record.crc)
      throw CorruptionError(formatted("{} is damaged or cut short: {} fails its checksum",
                                      quote(record.file), key_text(key)));
    record.is_checked = true;
  }

  void check_tiles(const LiveState& described, const std::vector<TensorId>& former) const {
    const KeyIndex keys(graph_);
    check_keys_differ(graph_, keys.entries());
    for (TensorId tensor = 0; tensor < tiles_.size(); ++tensor) {
      const TensorSpec& spec = graph_.tensors[tensor];
      const bool is_slice = described.tensors[former[tensor]].blocks() != whole_blocks(spec.shape);
      if (!spec.traits.unallocated && !is_slice) continue;
      const std::string what = formatted("{} in {}", key_text(keys.key_of(tensor)), quote(path()));
      if (is_slice) {
        throw UnsupportedError(what +
                               " is only one rank's slice of a tensor. Load each rank's file "
                               "there with torch.load, and save the state with torchcairn");
      }
      if (tiles_[tensor].empty() && volume(spec.shape) > 0)
        throw CorruptionError(what + " was saved without data");
      std::vector<const Box*> boxes;
      for (const Tile& tile : tiles_[tensor]) {
        if (described.graph.tensors[tile.data].dtype != spec.dtype)
          throw CorruptionError(what + " has parts of different dtypes");
        boxes.push_back(&tile.box);
      }
      check_tiling(spec.shape, boxes, what);
    }
  }

  bool has_stand_ins_;
  std::vector<std::vector<Tile>> tiles_;  // For each tensor.
  std::shared_ptr<Source> memory_;
};

}  // namespace

std::shared_ptr<Source> chunked_source(std::string path, Format format, Unpickled unpickled) {
  return std::make_shared<ChunkedSource>(std::move(path), format, std::move(unpickled));
}

}  // namespace torchcairn
