#include "checkpoint/offer.h"

#include <algorithm>
#include <deque>

#include "base/limits.h"
#include "base/text.h"
#include "format/codec.h"
#include "format/hash.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr uint64_t kLargestSampledWhole = 2 * kKiB;
constexpr int64_t kSamples = 4;
constexpr int64_t kSampleElements = 64;
constexpr size_t kSampleDigestSize = 8;

// Parts of rows, from the first to the last.
std::vector<Box> samples_of(const TensorSlice& slice) {
  if (slice.bytes() <= kLargestSampledWhole) return {slice.box};
  std::vector<Box> samples;
  for (int64_t number = 0; number < kSamples; ++number) {
    Box& sample = samples.emplace_back(slice.box);
    int64_t left = kSampleElements;
    for (size_t axis = sample.shape.size(); axis-- > 0;) {
      const int64_t size = std::min(left, sample.shape[axis]);
      sample.origin[axis] += (sample.shape[axis] - size) * number / (kSamples - 1);
      sample.shape[axis] = size;
      left /= size;
    }
  }
  return samples;
}

// Gives the slices at `positions` the hash of all their bytes, or else of samples.
void add_hashes(OfferedState& state, const std::vector<size_t>& positions, bool is_sampled,
                SliceStream& stream) {
  std::deque<TensorSlice> parts;
  std::vector<const TensorSlice*> listed;
  std::vector<std::string*> digests;
  for (const size_t i : positions) {
    const TensorSlice& slice = state.held[i];
    for (const Box& box : is_sampled ? samples_of(slice) : std::vector{slice.box}) {
      listed.push_back(&parts.emplace_back(slice.narrowed(box)));
      digests.push_back(&state.digests[i]);
    }
  }
  const std::vector<std::string> hashes = hash_slices(listed, kOneChunk, stream);
  for (size_t i = 0; i < hashes.size(); ++i) {
    std::string& digest = *digests[i];
    digest += hashes[i];
    if (is_sampled) digest = hash_of(digest).substr(0, kSampleDigestSize);
  }
}

// Of all that is under an entry.
std::string fingerprint(const OfferedState& state, EntryId id, SliceStream& stream) {
  const Graph& graph = state.live.graph;
  const KeyEntry& entry = (*state.entries)[id];
  const Node& node = graph.nodes[entry.node];
  std::string contents = entry.key + encode(node.value);
  if (node.tensor != kNoId) {
    auto held = std::ranges::equal_range(state.held, node.tensor, {}, &TensorSlice::tensor);
    for (const TensorSlice& slice : held)
      contents += hash_slices(std::array{&slice}, kOneChunk, stream)[0];
  }
  for (const EntryId child : entry.children()) contents += fingerprint(state, child, stream);
  return hash_of(contents);
}

void add_digests(OfferedState& state, const SaveOptions& options) {
  const Graph& graph = state.live.graph;
  SliceStream stream(Workload::plan(options.io, {}), [](auto) {});
  std::vector<bool> is_untagged(graph.tensors.size());
  for (EntryId id = 0; id < state.entries->size(); ++id) {
    const KeyEntry& entry = (*state.entries)[id];
    const Node& node = graph.nodes[entry.node];
    if (entry.per_rank) continue;
    if (node.tensor != kNoId) is_untagged[node.tensor] = !state.live.tensors[node.tensor].sharding;
    if (node.traits.generator && !state.generators.contains(entry.node))
      state.generators[entry.node] = fingerprint(state, id, stream);
  }
  std::vector<size_t> checked;
  for (size_t i = 0; i < state.held.size(); ++i) {
    const bool is_wanted = options.check_replicas || is_untagged[state.held[i].tensor];
    if (is_wanted && !state.held[i].spec->traits.buffer) checked.push_back(i);
  }
  state.digests.resize(state.held.size());
  add_hashes(state, checked, !options.check_replicas, stream);
}

}  // namespace

OfferedState hold_state(LiveState described, SharedEntries entries, const SaveOptions& options,
                        int world_size) {
  OfferedState state{std::move(described), std::move(entries), {}};
  const Graph& graph = state.live.graph;
  if (!state.entries) {
    state.entries =
        std::make_shared<std::vector<KeyEntry>>(walk_keys(graph, {.choose_rank = own_rank}));
  }
  const auto keys = tensor_keys(graph, *state.entries);
  state.held.reserve(keys.size());
  for (TensorId tensor = 0; tensor < keys.size(); ++tensor) {
    const TensorSpec& spec = graph.tensors[tensor];
    if (!keys[tensor]) continue;
    const std::string_view key = keys[tensor].value_or("");
    if (spec.traits.unallocated) {
      throw UnsupportedError(
          formatted("{} has no data: it is on the meta device, or lazy and not yet run. "
                    "Materialise it before saving",
                    key_text(key)));
    }
    const LiveTensor& live = state.live.tensors[tensor];
    for (Block& block : live.blocks()) {
      state.held.push_back({tensor, key, &spec, spec.dtype, std::move(block.box), live.array.get(),
                            std::move(block.local_origin)});
    }
  }
  if (world_size > 1) add_digests(state, options);
  return state;
}

Offer take_offer(OfferedState& state) {
  Graph& graph = state.live.graph;
  Offer offer{{std::move(graph.nodes), graph.tensors}, {}, std::move(state.generators)};
  offer.holdings.reserve(state.held.size());
  for (size_t i = 0; i < state.held.size(); ++i) {
    const TensorSlice& slice = state.held[i];
    offer.holdings.push_back({slice.tensor, slice.box, slice.spec->traits.buffer,
                              state.digests.empty() ? "" : std::move(state.digests[i])});
  }
  return offer;
}

}  // namespace torchcairn
