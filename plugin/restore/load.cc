#include "restore/load.h"

#include <algorithm>
#include <array>

#include "base/language.h"
#include "base/text.h"
#include "graph/exclusion.h"
#include "graph/inference.h"
#include "graph/partial_weights.h"
#include "graph/ranks.h"
#include "graph/saved_view.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

auto with_source(const SourceOpener& open, const auto& work) {
  constexpr int kTries = 20;
  for (int tries = 1;; ++tries) {
    try {
      return work(*open());
    } catch (const ReplacedError&) {
      if (tries == kTries) throw;
    }
  }
}

// Reads the tensors that a part of the source's graph reaches.
Loaded read_part(Source& source, Graph part, const IoOptions& options,
                 const ArrayFactory& make_array) {
  source.check_shapes_known();
  Loaded loaded{std::move(part), {}};
  loaded.arrays.resize(loaded.graph.tensors.size());
  ReadPlan plan{KeyIndex(loaded.graph)};
  for (const TensorId tensor : plan.keys.tensors()) plan.add_whole(loaded.graph, tensor);
  std::vector<ReadRequest>& requests = plan.requests;
  source.check_sizes(requests, options);
  for (ReadRequest& request : requests) {
    const TensorSpec& spec = loaded.graph.tensors[request.tensor];
    loaded.arrays[request.tensor] =
        make_array(spec.dtype, spec.shape, Destination::kNew, nullptr, {});
    request.array = loaded.arrays[request.tensor].get();
  }
  announce_reading(loaded.graph, requests, options);
  source.read(requests, options);
  return loaded;
}

// A dict of the given entries, by their keys below `prefix`.
Graph flat_part(const SavedView& view, const std::vector<EntryId>& entries, std::string_view prefix,
                Vertex root) {
  Graph part{{std::move(root)}, view.graph().tensors};
  Extractor extractor(view, part, [](EntryId) {});
  for (const EntryId id : entries) {
    const VertexId child =
        extractor.extract(id, [&](EntryId leaf) { return view.vertex(leaf).tensor; });
    part.link(kRoot, std::string(relative_key(view.name(id), prefix)), child);
  }
  return part;
}

std::vector<EntryId> find_tensors(const Source& source, const SavedView& view,
                                  const std::vector<std::string>& keys) {
  std::vector<EntryId> entries;
  std::vector<std::string> absent;
  for (const std::string& key : keys) {
    entries.push_back(view.find(key));
    if (entries.back() == kNoId || view.vertex(entries.back()).tensor == kNoId)
      absent.push_back(quote(key));
  }
  if (absent.empty()) return entries;
  throw NotFoundError(formatted("{} has no tensor {}. Inspect it to see its keys",
                                quote(source.path()), join_first(absent, 20)));
}

bool is_unused_average(Source& source, const std::vector<KeyEntry>& entries, std::string_view key) {
  const KeyEntry* counter = update_counter_of(source.graph(), entries, key);
  if (counter == nullptr) return false;
  const TensorId tensor = source.graph().vertices[counter->vertex].tensor;
  alignas(std::max_align_t) std::array<std::byte, 2 * sizeof(double)> count{};
  HostArray array(count.data(), source.graph().tensors[tensor].stored_dtype, {});
  const ReadRequest request{tensor, counter->key, &array, whole_blocks({})};
  source.read({&request, 1}, {});
  return count == decltype(count){};
}

struct WeightsChoice {
  std::optional<std::string> key;
  std::vector<std::string> unused_averages{};  // Preferred, had they been updated.
};

// Decided when reading, since the save's plan knows no tensor's contents.
WeightsChoice choose_weights_key(Source& source) {
  const Graph& graph = source.graph();
  const std::vector<KeyEntry> entries = walk_keys(graph);
  WeightsChoice choice{source.summary().inference};
  if (!choice.key) choice.key = default_inference_key(graph, entries);
  while (choice.key && is_unused_average(source, entries, *choice.key)) {
    choice.unused_averages.push_back(*choice.key);
    choice.key = default_inference_key(graph, entries, choice.unused_averages);
  }
  return choice;
}

}  // namespace

std::optional<std::string> recorded_weights_key(Source& source) {
  if (!source.summary().inference) return std::nullopt;
  source.graph();  // Damage to the manifest is an error.
  try {
    return choose_weights_key(source).key;
  } catch (const CorruptionError&) {
    return std::nullopt;
  }
}

Loaded load_state(const SourceOpener& open, const KeyChoice& keys, const IoOptions& options,
                  const ArrayFactory& make_array) {
  return with_source(open, [&](Source& source) {
    const KeyChoice by_prefix = keys.resolved(source.graph());
    source.check_readable(by_prefix.selection());
    Graph part = chosen_part(source.graph(), by_prefix);
    check_nothing_left_out(part);
    return read_part(source, std::move(part), options, make_array);
  });
}

std::string weights_key(Source& source, const std::vector<std::string>& select) {
  if (select.size() > 1) {
    throw InvalidArgumentError(
        formatted("select names the one key that holds the weights, but has {}. To read several, "
                  "use load or restore",
                  select.size()));
  }
  if (!select.empty()) return Selection(select).prefixes()[0];
  const auto [key, unused_averages] = choose_weights_key(source);
  if (key) return *key;
  source.check_readable(Selection({"model", "ema", "state_dict"}));
  if (!unused_averages.empty()) {
    throw NotFoundError(formatted(
        "{} in {} is an average that was never updated, so it holds the initial weights. Name the "
        "key of the weights that you want with select",
        key_text(unused_averages[0]), quote(source.path())));
  }
  const Graph& graph = source.graph();
  const auto is_tensor = [&](const Edge& edge) {
    return graph.vertices[edge.child].kind == VertexKind::kTensor;
  };
  const auto is_layers = [&](const Edge& edge) { return edge.name.ends_with(".weight"); };
  const std::vector<Edge>& top = graph.vertices[kRoot].children;
  if (std::ranges::all_of(top, is_tensor) || std::ranges::any_of(top, is_layers)) return "";
  throw NotFoundError(formatted(
      "{} does not say which of its keys holds the weights. Save it with "
      "{}, or name the key with select",
      quote(source.path()), spelt("inference=", ".inference = ") + literal_text("<key>")));
}

std::vector<std::string> beside_weights(const Graph& graph, const std::string& key) {
  constexpr auto kOfTraining =
      std::to_array<std::string_view>({"optimizer", "lr_scheduler", "dataloader", "train_state"});
  const Vertex& root = graph.vertices[kRoot];
  const auto is_of_training = [&](const Edge& edge) {
    return std::ranges::count(kOfTraining, split(edge.name, '.')[0]) > 0;
  };
  if (!key.empty() || root.kind != VertexKind::kDict) return {};
  const bool has_training = std::ranges::any_of(root.children, is_of_training);
  std::set<std::string> others;
  for (const Edge& edge : root.children) {
    const Vertex& child = graph.vertices[edge.child];
    const bool is_weight = child.tensor != kNoId || child.kind == VertexKind::kComposite ||
                           edge.name.find('.') != std::string::npos;
    if (is_of_training(edge) || (!is_weight && (has_training || child.is_leaf())))
      others.emplace(split(edge.name, '.')[0]);
  }
  others.erase("");
  return {others.begin(), others.end()};
}

void choose_weights(Source& source, const LiveState& model, RestoreRequest& request) {
  const std::string key = weights_key(source, request.options.select);
  KeyChoice keys = request.keys().resolved_below(key, source.graph(), &model.graph);
  if (request.options.select.empty())
    std::ranges::move(beside_weights(source.graph(), key), std::back_inserter(keys.exclude));
  request.set_keys(std::move(keys));
}

Loaded load_inference_state(const SourceOpener& open, const LoadOptions& options,
                            const ArrayFactory& make_array) {
  return with_source(open, [&](Source& source) {
    const std::string key = weights_key(source, options.select);
    const Selection selection({key}, options.select.empty() ? beside_weights(source.graph(), key)
                                                            : std::vector<std::string>());
    source.check_readable(selection);
    if (source.summary().world_size == 1) check_is_no_slice(source.graph(), source.path());
    SavedView view(source.graph(), selection, {});
    if (const EntryId id = view.find(key); id != kNoId && view.vertex(id).is_leaf()) {
      throw InvalidArgumentError(formatted("{} is {}, and no state dict. Read it with load",
                                           key_text(key), view.describe(id)));
    }
    Vertex root{.kind = VertexKind::kModule, .value = view.module_versions(key)};
    Graph part = flat_part(view, view.flat_entries(key), key, std::move(root));
    check_nothing_left_out(part, key);
    check_is_one_model(part, key);
    return read_part(source, std::move(part), options.io, make_array);
  });
}

std::vector<std::shared_ptr<Array>> load_arrays(const SourceOpener& open,
                                                const std::vector<std::string>& keys,
                                                const IoOptions& options,
                                                const ArrayFactory& make_array) {
  return with_source(open, [&](Source& source) {
    const SavedView view(source.graph(), {}, {});
    const std::vector<EntryId> entries = find_tensors(source, view, keys);
    const Loaded loaded = read_part(
        source, flat_part(view, entries, "", {.kind = VertexKind::kDict}), options, make_array);
    std::vector<std::shared_ptr<Array>> arrays;
    for (const EntryId id : entries) arrays.push_back(loaded.arrays[view.vertex(id).tensor]);
    return arrays;
  });
}

std::shared_ptr<Array> load_array_shard(const SourceOpener& open, const std::string& key,
                                        const Layout& layout, int64_t rank,
                                        const ArrayFactory& make_array) {
  return with_source(open, [&](Source& source) {
    const SavedView view(source.graph(), {}, {});
    const TensorId tensor = view.vertex(find_tensors(source, view, {key})[0]).tensor;
    const TensorSpec& spec = source.graph().tensors[tensor];
    const Sharding sharding = Sharding::of(layout, spec.shape, layout.mesh().coordinate(rank));
    return load_blocks(source, {tensor, key, nullptr, sharding.blocks}, sharding.local_shape, {},
                       make_array);
  });
}

std::shared_ptr<Array> load_blocks(Source& source, ReadRequest request, const Shape& shape,
                                   const IoOptions& options, const ArrayFactory& make_array) {
  source.check_shapes_known();
  const TensorSpec& spec = source.graph().tensors[request.tensor];
  for (const Block& block : request.blocks) {
    if (lies_within(block.box, spec.shape) &&
        lies_within({block.local_origin, block.box.shape}, shape))
      continue;
    throw InvalidArgumentError(formatted("{} is {}, so it has no part {}", key_text(request.key),
                                         spec.to_string(), box_text(block.box)));
  }
  source.check_sizes({&request, 1}, options);
  auto array = make_array(spec.dtype, shape, Destination::kNew, nullptr, {});
  request.array = array.get();
  announce_reading(source.graph(), {&request, 1}, options);
  source.read({&request, 1}, options);
  return array;
}

CheckpointInfo inspect_checkpoint(const SourceOpener& open) {
  return with_source(open, [](Source& source) {
    const Summary& summary = source.summary();
    const StepRecord record = summary.record.value_or(StepRecord());
    CheckpointInfo info{.metadata = summary.metadata,
                        .time = summary.time,
                        .tensor_bytes = summary.tensor_bytes,
                        .world_size = summary.world_size,
                        .producer = summary.producer,
                        .inference = recorded_weights_key(source),
                        .metrics = record.metrics,
                        .recovery = record.recovery,
                        .resumed_from = record.resumed_from,
                        .trimmed = summary.trimmed};
    if (summary.record) info.step = record.step;
    const Graph& graph = source.graph();
    const KeyIndex keys(graph);
    for (const KeyEntry& entry : keys.entries()) {
      const Vertex& vertex = graph.vertices[entry.vertex];
      if (vertex.kind == VertexKind::kValue) info.values[entry.key] = vertex.value;
      if (vertex.kind != VertexKind::kTensor) continue;
      const TensorSpec& spec = graph.tensors[vertex.tensor];
      TensorInfo& tensor =
          info.tensors[entry.key] = {spec.dtype, spec.stored_dtype, spec.shape, spec.layout, {}};
      if (keys.key_of(vertex.tensor) != entry.key) tensor.tied_to = keys.key_of(vertex.tensor);
    }
    for (const AssetFile& asset : source.assets()) info.assets[asset.name] = asset.size;
    return info;
  });
}

void verify_checkpoint(const SourceOpener& open, const IoOptions& options) {
  with_source(open, [&](Source& source) { source.verify(options); });
}

Asset load_asset(const SourceOpener& open, const std::string& name) {
  return with_source(open, [&](Source& source) {
    std::vector<std::string> names;
    for (const AssetFile& asset : source.assets()) {
      if (asset.name == name)
        return Asset{.contents = source.read_asset(asset), .is_json = asset.is_json};
      names.push_back(quote(asset.name));
    }
    throw NotFoundError(formatted("{} has no asset {}. It has {}", quote(source.path()),
                                  quote(name), join_first(names, 10)));
  });
}

}  // namespace torchcairn
