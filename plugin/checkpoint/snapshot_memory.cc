#include "checkpoint/snapshot_memory.h"

#include <algorithm>

#include "base/process_local.h"
#include "checkpoint/background.h"
#include "checkpoint/narrowing.h"
#include "graph/exclusion.h"

namespace torchcairn {
namespace {

struct SpareMemory {
  std::mutex mutex;
  std::vector<SnapshotMemory> spares;
  size_t borrowed = 0;
};

// Those that the next save will get, or nothing while a save may be pinning its own.
std::shared_ptr<PinnedBlocks> next_pinned_blocks() {
  auto& spare = process_local<SpareMemory>();
  const std::scoped_lock lock(spare.mutex);
  if (spare.borrowed > 0) return nullptr;
  return spare.spares.empty() ? spare.spares.emplace_back().pinned : spare.spares.back().pinned;
}

}  // namespace

std::shared_ptr<SnapshotMemory> borrow_snapshot_memory() {
  auto& spare = process_local<SpareMemory>();
  auto memory = std::make_unique<SnapshotMemory>();
  {
    const std::scoped_lock lock(spare.mutex);
    ++spare.borrowed;
    if (!spare.spares.empty()) {
      *memory = std::move(spare.spares.back());
      spare.spares.pop_back();
    }
  }
  return {memory.release(), [&spare](SnapshotMemory* used) {
            const std::unique_ptr<SnapshotMemory> owned(used);
            const std::scoped_lock lock(spare.mutex);
            --spare.borrowed;
            spare.spares.push_back(std::move(*used));
          }};
}

void prepare_snapshot_memory(const LiveState& state, const SaveOptions& options) {
  Graph graph = state.graph;
  cut_excluded(graph, options.exclude);
  cut_excluded(graph, state.excluded);
  const KeyIndex keys(graph, {.choose_rank = own_rank});
  narrow_dtypes(graph, keys.entries(), options.store_as);
  uint64_t bytes = 0;
  Device* device = nullptr;
  for (const TensorId tensor : keys.tensors()) {
    if (state.tensors[tensor].array->device() == nullptr) continue;
    device = state.tensors[tensor].array->device();
    bytes += graph.tensors[tensor].stored_bytes();
  }
  const std::shared_ptr<PinnedBlocks> blocks = device == nullptr ? nullptr : next_pinned_blocks();
  if (!blocks) return;
  const size_t share = bytes / (options.group ? options.group->size() : 1);
  start_chore([blocks, share, device] { blocks->grow_to(share, *device); });
}

}  // namespace torchcairn
