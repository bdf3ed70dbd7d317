#include "save/snapshot_memory.h"

#include <algorithm>
#include <cstring>

#include "base/process_local.h"
#include "graph/exclusion.h"
#include "save/background.h"
#include "save/narrowing.h"

namespace torchcairn {
namespace {

struct SpareMemory {
  std::mutex mutex;
  std::vector<SnapshotMemory> spares;
  size_t borrowed = 0;
  std::shared_ptr<Task> touching;
};

// The blocks that the next save will get, or nothing while a save may be pinning its own.
std::shared_ptr<PinnedBlocks> next_pinned_blocks() {
  auto& spare = process_local<SpareMemory>();
  const std::scoped_lock lock(spare.mutex);
  if (spare.borrowed > 0) return nullptr;
  return spare.spares.empty() ? spare.spares.emplace_back().pinned : spare.spares.back().pinned;
}

std::shared_ptr<Task> touching_task() {
  auto& spare = process_local<SpareMemory>();
  const std::scoped_lock lock(spare.mutex);
  return spare.touching;
}

std::shared_ptr<SnapshotMemory> take_spare() {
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

// A rank may get a little more than its share.
void touch(Scratch& pages, uint64_t share) {
  const size_t size = share + share / 16;
  std::memset(pages.reserve(size), 0, size);
}

void start_touching(uint64_t unsteady_share, uint64_t steady_share) {
  auto& spare = process_local<SpareMemory>();
  const std::scoped_lock lock(spare.mutex);
  if (spare.borrowed > 0 && (!spare.touching || spare.touching->wait_for(0))) return;
  spare.touching = start_chore([=, earlier = spare.touching] {
    if (earlier) earlier->join();
    const std::shared_ptr<SnapshotMemory> memory = take_spare();
    touch(memory->unsteady_pages, unsteady_share);
    touch(memory->steady_pages, steady_share);
  });
}

}  // namespace

std::shared_ptr<SnapshotMemory> borrow_snapshot_memory() {
  if (const std::shared_ptr<Task> touching = touching_task()) touching->join();
  return take_spare();
}

bool is_snapshot_memory_being_touched() {
  const std::shared_ptr<Task> touching = touching_task();
  return touching && !touching->wait_for(0);
}

void prepare_snapshot_memory(const LiveState& state, const SaveOptions& options, bool touches) {
  Graph graph = state.graph;
  cut_excluded(graph, options.exclude);
  cut_excluded(graph, state.excluded);
  const KeyIndex keys(graph, {.choose_rank = own_rank});
  narrow_dtypes(graph, keys.entries(), options.store_as);
  uint64_t on_devices = 0;
  uint64_t unsteady = 0;
  uint64_t steady = 0;
  Device* device = nullptr;
  for (const TensorId tensor : keys.tensors()) {
    const TensorSpec& spec = graph.tensors[tensor];
    Device* const own = state.tensors[tensor].array->device();
    uint64_t& on_host = spec.traits.steady ? steady : unsteady;
    (own != nullptr ? on_devices : on_host) += aligned_size(spec.stored_bytes());
    if (own != nullptr) device = own;
  }
  const size_t ranks = options.group ? options.group->size() : 1;
  const std::shared_ptr<PinnedBlocks> blocks = device == nullptr ? nullptr : next_pinned_blocks();
  if (touches && device == nullptr) start_touching(unsteady / ranks, steady / ranks);
  if (!blocks) return;
  const size_t share = on_devices / ranks;
  start_chore([blocks, share, device] { blocks->grow_to(share, *device); });
}

}  // namespace torchcairn
