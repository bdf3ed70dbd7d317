#include "save/offer.h"

#include <unordered_set>

#include "base/text.h"
#include "graph/marks.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A rank that steps a whole parameter and has no slots for it must not get another rank's.
void mark_absent_slots(LiveState& live) {
  Graph& graph = live.graph;
  for (const auto& [optimizer, parameters] : live.parameters) {
    const VertexId state = graph.vertices[optimizer].child("state");
    if (state == kNoId) continue;
    std::unordered_set<std::string> present;
    for (const Edge& edge : graph.vertices[state].children) present.insert(edge.name);
    for (const LiveParameter& parameter : parameters) {
      std::string name = parameter_segment(parameter.name);
      if (present.contains(name) || graph.vertices[parameter.vertex].traits.independent ||
          live.tensors[parameter.tensor].sharding) {
        continue;
      }
      const VertexId none =
          graph.add({.kind = VertexKind::kDict, .type_name = std::string(kAbsentType)});
      graph.vertices[state].children.push_back(
          {std::move(name), none, parameter.name.kind() == Value::Kind::kInt});
    }
  }
}

}  // namespace

OfferedState hold_state(LiveState described, std::optional<KeyIndex> known) {
  const KeyIndex keys = known ? *known : KeyIndex(described.graph, {.choose_rank = own_rank});
  OfferedState state{std::move(described), keys, {}};
  state.held.reserve(keys.tensors().size());
  for (const TensorId tensor : keys.tensors()) {
    const TensorSpec& spec = state.live.graph.tensors[tensor];
    const std::string_view key = keys.key_of(tensor);
    if (spec.traits.unallocated) {
      throw UnsupportedError(
          formatted("{} has no data: it is on the meta device, or lazy and not yet run. "
                    "Materialise it before saving",
                    key_text(key)));
    }
    const LiveTensor& live = state.live.tensors[tensor];
    const auto hold = [&](Box box, Shape local_origin) {
      state.held.push_back({tensor, key, &spec, spec.dtype, std::move(box), live.array.get(),
                            std::move(local_origin)});
    };
    if (live.sharding) {
      for (const Block& block : live.sharding->blocks) hold(block.box, block.local_origin);
    } else if (volume(spec.shape) > 0) {
      hold(whole(spec.shape), Shape(spec.shape.size()));
    }
  }
  return state;
}

Offer take_offer(OfferedState& state, const SaveOptions& options) {
  if (options.group && options.group->size() > 1) mark_absent_slots(state.live);
  Graph& graph = state.live.graph;
  Offer offer{{std::move(graph.vertices), graph.tensors}, {}};
  offer.holdings.reserve(state.held.size());
  for (const TensorSlice& slice : state.held)
    offer.holdings.push_back({slice.tensor, slice.box, options.overlap && slice.spec->traits.steady,
                              slice.spec->traits.too_large});
  return offer;
}

}  // namespace torchcairn
