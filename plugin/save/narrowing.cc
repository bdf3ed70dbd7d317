#include "save/narrowing.h"

#include "base/dtype.h"
#include "base/text.h"
#include "engine/range_check.h"
#include "graph/published.h"
#include "torchcairn/errors.h"

namespace torchcairn {

// Scalars keep their type: a step count in bfloat16 would stop at 256.
void narrow_dtypes(Graph& graph, const std::vector<KeyEntry>& entries,
                   const std::map<std::string, DType>& store_as) {
  if (store_as.empty()) return;
  std::map<std::string_view, DType> rules;
  for (const auto& [prefix, dtype] : store_as) {
    if (!is_floating(dtype)) {
      throw InvalidArgumentError(
          formatted("store_as takes floating-point types, not {}", dtype_name(dtype)));
    }
    rules[std::string_view(prefix).substr(0, prefix.size() - size_t{prefix.ends_with('.')})] =
        dtype;
  }
  const PublishedForms forms(graph);
  for (const KeyEntry& entry : entries) {
    const TensorId tensor = graph.vertices[entry.vertex].tensor;
    if (tensor == kNoId || keeps_its_dtype(graph, entry)) continue;
    std::string_view prefix = entry.key;
    while (!prefix.empty() && !rules.contains(prefix)) prefix = parent_key(prefix);
    const auto rule = rules.find(prefix);
    TensorSpec& spec = graph.tensors[tensor];
    if (rule == rules.end() || !is_floating(spec.dtype) || spec.shape.empty()) continue;
    const bool is_narrower = element_size(rule->second) < element_size(spec.dtype) &&
                             !forms.stays_float32(entry.key, rule->second);
    spec.stored_dtype = is_narrower ? rule->second : spec.dtype;
  }
}

void mark_too_large(LiveState& state, const SaveOptions& options) {
  if (options.store_as.empty()) return;
  Graph& graph = state.graph;
  const KeyIndex keys(graph, {.choose_rank = own_rank});
  std::vector<TensorSpec> as_described = graph.tensors;
  narrow_dtypes(graph, keys.entries(), options.store_as);
  const std::vector<TensorSpec> narrowed = std::exchange(graph.tensors, std::move(as_described));
  std::vector<TensorSlice> slices;
  for (const TensorId tensor : keys.tensors()) {
    const TensorSpec& spec = narrowed[tensor];
    if (spec.stored_dtype == spec.dtype || spec.traits.unallocated) continue;
    for (Block& block : state.tensors[tensor].blocks()) {
      slices.push_back({tensor, keys.key_of(tensor), &spec, spec.stored_dtype, std::move(block.box),
                        state.tensors[tensor].array.get(), std::move(block.local_origin)});
    }
  }
  const std::vector<bool> exceed = exceed_stored_dtypes(slices, options.io);
  for (size_t i = 0; i < slices.size(); ++i)
    graph.tensors[slices[i].tensor].traits.too_large |= exceed[i];
}

}  // namespace torchcairn
