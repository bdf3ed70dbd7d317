#include "restore/source.h"

#include <algorithm>
#include <cstring>

#include "base/language.h"
#include "base/limits.h"
#include "base/text.h"
#include "engine/array_copy.h"
#include "graph/keys.h"
#include "layout/box.h"
#include "live/live_state.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

class MemorySource final : public Source {
 public:
  MemorySource(std::string path, LiveState state)
      : path_(std::move(path)), state_(std::move(state)) {
    count_tensors(state_.graph, summary_);
  }

  std::string path() const override { return path_; }
  const Summary& summary() const override { return summary_; }
  const Graph& graph() override { return state_.graph; }

  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    std::vector<ArrayCopy> copies;
    for (const ReadRequest& request : requests) {
      if (request.array == nullptr) continue;
      for (const Block& block : request.blocks)
        copies.push_back({state_.tensors[request.tensor].array.get(), request.array, block});
    }
    return [copies = std::move(copies), options] { copy_arrays(copies, options); };
  }

 private:
  std::string path_;
  LiveState state_;
  Summary summary_;
};

}  // namespace

ReadPlan ReadPlan::of_everything(const Graph& saved) {
  ReadPlan plan{KeyIndex(saved)};
  for (TensorId tensor = 0; tensor < saved.tensors.size(); ++tensor) plan.add_whole(saved, tensor);
  return plan;
}

void ReadPlan::add_whole(const Graph& saved, TensorId tensor) {
  add(tensor, whole_blocks(saved.tensors[tensor].shape));
}

ReadPlan ReadPlan::share_of(const Graph& saved, int rank, int ranks) const {
  ReadPlan share{keys};
  std::vector<uint64_t> loads(ranks);
  for (const ReadRequest& request : requests) {
    const auto idlest = std::ranges::min_element(loads);
    *idlest += saved.tensors[request.tensor].stored_bytes();
    if (idlest - loads.begin() == rank) share.requests.push_back(request);
  }
  return share;
}

// Planning twice is worth it only for a lot of memory.
void Source::check_sizes(std::span<const ReadRequest> requests, const IoOptions& options) {
  uint64_t bytes = 0;
  for (const ReadRequest& request : requests) {
    bytes += graph().tensors[request.tensor].stored_bytes();
    if (bytes <= 128 * kMiB) continue;
    prepare(requests, options);
    return;
  }
}

void Source::verify_tensors(const IoOptions& options) {
  const ReadPlan plan = ReadPlan::of_everything(graph_by_rank());
  announce_reading(graph(), plan.requests, options);
  read(plan.requests, options);
}

void Source::check_readable(const Selection& selection) const {
  for (const auto& [key, reason] : stand_ins()) {
    if (selection.of(key) == Selected::kNo) continue;
    throw UnsupportedError(formatted(
        "cannot read {} of {}: {}. Leave it out with select or exclude. If you trust the file, you "
        "can also load it with its own library, such as by torch.load, and pass its state to "
        "torchcairn.save{}",
        key_text(key), quote(path()), reason, spelt("", " in Python")));
  }
}

void Source::stream_asset(const AssetFile& asset,
                          const std::function<void(std::string_view)>& take) {
  stream_file(*asset_file(asset).open(), take);
}

std::string Source::read_asset(const AssetFile& asset) {
  std::string contents;
  stream_asset(asset, [&](std::string_view part) { contents += part; });
  return contents;
}

void announce_reading(const Graph& saved, std::span<const ReadRequest> requests,
                      const IoOptions& options) {
  if (!options.expect) return;
  uint64_t bytes = 0;
  for (const ReadRequest& request : requests) {
    for (const Block& block : request.blocks)
      bytes += volume(block.box.shape) * element_size(saved.tensors[request.tensor].stored_dtype);
  }
  options.expect(bytes);
}

Location Source::asset_file(const AssetFile& asset) {
  throw NotFoundError(formatted("{} has no asset {}", quote(path()), quote(asset.name)));
}

std::shared_ptr<Source> memory_source(std::string path, LiveState state) {
  return std::make_shared<MemorySource>(std::move(path), std::move(state));
}

void count_tensors(const Graph& graph, Summary& summary) {
  summary.tensor_count = graph.tensors.size();
  summary.tensor_bytes = 0;
  for (const TensorSpec& spec : graph.tensors) summary.tensor_bytes += spec.stored_bytes();
}

bool same_contents(Source& source, TensorId a, TensorId b, const IoOptions& options) {
  const TensorSpec& spec = source.graph().tensors[a];
  if (spec.stored_dtype != source.graph().tensors[b].stored_dtype) return false;
  const size_t element = element_size(spec.stored_dtype);
  const size_t room = aligned_size(std::min(options.memory_budget / 8, 8 * kMiB));
  const HostMemory memory = allocate_pages(2 * room);
  bool same = true;
  for_each_slab(whole(spec.shape), static_cast<int64_t>(room / element), [&](const Box& slab) {
    if (!same) return;
    HostArray first(memory.get(), spec.stored_dtype, slab.shape);
    HostArray second(memory.get() + room, spec.stored_dtype, slab.shape);
    const std::vector<Block> blocks = {{slab, whole(slab.shape).origin}};
    const std::vector<ReadRequest> requests = {{a, "a tied tensor", &first, blocks},
                                               {b, "a tied tensor", &second, blocks}};
    source.read(requests, options);
    same = std::memcmp(memory.get(), memory.get() + room, volume(slab.shape) * element) == 0;
  });
  return same;
}

}  // namespace torchcairn
