#include "checkpoint/offer.h"

#include <algorithm>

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

std::string sampled_digest(const TensorSlice& slice, SliceStream& stream) {
  std::string bytes;
  for (const Box& sample : samples_of(slice))
    stream.add(slice.narrowed(sample), [&](Bytes run) {
      bytes.append(reinterpret_cast<const char*>(run.data()), run.size());
    });
  return hash_of(bytes).substr(0, kSampleDigestSize);
}

// Of all that is under an entry.
std::string fingerprint(const OfferedState& state, EntryId id, SliceStream& stream) {
  const Graph& graph = state.live.graph;
  const Node& node = graph.nodes[state.entries[id].node];
  std::string contents = state.entries[id].key + encode(node.value);
  if (node.tensor != kNoId) {
    auto held = std::ranges::equal_range(state.held, node.tensor, {}, &TensorSlice::tensor);
    for (const TensorSlice& slice : held) contents += hash_slice(slice, slice.bytes(), stream);
  }
  for (const EntryId child : state.entries[id].children())
    contents += fingerprint(state, child, stream);
  return hash_of(contents);
}

void add_digests(const OfferedState& state, const SaveOptions& options, Offer& offer) {
  const Graph& graph = state.live.graph;
  SliceStream stream(Workload::plan(options.io, {}).window, [](auto) {});
  std::vector<bool> is_untagged(graph.tensors.size());
  for (EntryId id = 0; id < state.entries.size(); ++id) {
    const KeyEntry& entry = state.entries[id];
    const Node& node = graph.nodes[entry.node];
    if (entry.per_rank) continue;
    if (node.tensor != kNoId) is_untagged[node.tensor] = !state.live.tensors[node.tensor].sharding;
    if (node.traits.generator && !offer.generators.contains(entry.node))
      offer.generators[entry.node] = fingerprint(state, id, stream);
  }
  for (size_t i = 0; i < state.held.size(); ++i) {
    const TensorSlice& slice = state.held[i];
    Holding& holding = offer.holdings[i];
    if (holding.is_buffer) continue;
    if (options.check_replicas) {
      holding.digest = hash_slice(slice, slice.bytes(), stream);
    } else if (is_untagged[slice.tensor]) {
      holding.digest = sampled_digest(slice, stream);
    }
  }
}

}  // namespace

std::pair<OfferedState, Offer> offer_state(LiveState described, const SaveOptions& options,
                                           int world_size) {
  OfferedState state{std::move(described), {}, {}};
  const Graph& graph = state.live.graph;
  state.entries = walk_keys(graph, {.choose_rank = own_rank});
  const auto keys = tensor_keys(graph, state.entries);

  Offer offer{graph, {}};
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
      state.held.push_back({tensor, key, &spec, spec.dtype, block.box, live.array.get(),
                            std::move(block.local_origin)});
      offer.holdings.push_back({tensor, std::move(block.box), spec.traits.buffer});
    }
  }
  if (world_size > 1) add_digests(state, options, offer);
  return {std::move(state), std::move(offer)};
}

}  // namespace torchcairn
