#include "interop/convert/chosen_part.h"

#include <algorithm>

#include "base/text.h"
#include "graph/exclusion.h"
#include "graph/partial_weights.h"
#include "graph/ranks.h"
#include "interop/foreign_keys.h"
#include "interop/hub/configs.h"
#include "restore/load.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// Files that are to lie beside a library's configuration are those of its model, and of no wrapper.
std::string find_weights(Source& source, const std::vector<std::string>& select,
                         const PublishedForms& forms, bool is_for_library) {
  const auto has_asset = [&](std::string_view name) {
    return std::ranges::count(source.assets(), name, &AssetFile::name) > 0;
  };
  if (select.empty() && !source.summary().inference && has_asset(hub::kPipelineIndex)) return "";
  const std::string key = weights_key(source, select);
  return select.empty() && (is_for_library || has_asset(hub::kConfig))
             ? model_within(source.graph(), forms, key)
             : key;
}

}  // namespace

ChosenPart::ChosenPart(Source& source, const ConvertRequest& request, bool is_for_library)
    : forms(source.graph()) {
  source.check_shapes_known();
  const bool is_copy =
      request.to == Format::kTorchcairn && request.keys.empty() && !request.for_inference;
  const Graph& saved = is_copy ? source.graph_by_rank() : source.graph();
  const KeyChoice keys = choose_keys(source, saved, request, is_for_library);
  selection = keys.selection();
  source.check_readable(selection);
  if (request.for_inference && source.summary().world_size == 1)
    check_is_no_slice(saved, source.path());
  graph = chosen_part(saved, keys);
  check_nothing_left_out(graph, weights_key);
  assembler.emplace(graph);
  if (!request.for_inference) return;
  check_is_one_model(graph, weights_key);
  for (Vertex& vertex : graph.vertices)
    std::erase_if(vertex.children,
                  [&](const Edge& it) { return graph.vertices[it.child].is_annex(); });
  // The user's own names take the place of the library's.
  if (request.keys.rename.empty() && !request.keys.functions.rename) name_for_inference();
}

KeyChoice ChosenPart::choose_keys(Source& source, const Graph& saved, const ConvertRequest& request,
                                  bool is_for_library) {
  if (request.for_inference) {
    weights_key = find_weights(source, request.keys.select, forms, is_for_library);
    KeyChoice keys = request.keys.resolved_below(weights_key, saved);
    if (request.keys.select.empty())
      std::ranges::move(beside_weights(saved, weights_key), std::back_inserter(keys.exclude));
    return keys;
  }
  KeyChoice keys = request.keys.resolved(saved);
  const Selection given(request.keys.select);
  if (given.prefixes().size() == 1 && keys.select == request.keys.select)
    lone_key = given.prefixes()[0];
  return keys;
}

void ChosenPart::name_for_inference() {
  Vertex& root = graph.vertices[kRoot];
  if (!root.is_mapping() || root.children.empty()) return;
  if (const Value* name = forms.find(weights_key, "class")) model_class = name->as_string();
  if (forms.find(weights_key, "library") != nullptr) {
    origins = publish(graph, weights_key, forms, assembler.value(), left_out);
  } else {
    inner_model = forms.first_with("library", weights_key);
    drop_wrappers(root);
  }
}

std::string model_within(const Graph& saved, const PublishedForms& forms,
                         const std::string& weights) {
  std::optional<std::string> common;
  for (const KeyEntry& entry : walk_keys(saved)) {
    if (saved.vertices[entry.vertex].tensor == kNoId || entry.is_optional ||
        !is_under(entry.key, weights))
      continue;
    if (!common) common = parent_key(entry.key);
    while (!is_under(entry.key, *common)) common = std::string(parent_key(*common));
  }
  std::string model = weights;
  const std::string deepest = common.value_or("");
  for (std::string_view key = deepest; key.size() >= weights.size() && !key.empty();
       key = parent_key(key)) {
    if (forms.find(key, "library") != nullptr || last_segment(key) == "_orig_mod") model = key;
  }
  return forms.find(weights, "library") != nullptr ? weights : model;
}

std::map<std::string, std::string> publish(Graph& part, const std::string& model,
                                           const PublishedForms& forms, Assembler& assembler,
                                           Omissions& left_out) {
  if (const Value* obstacle = forms.find(model, "obstacle")) {
    throw UnsupportedError(formatted(
        "cannot export {} under the names that its library publishes: {}. Restore it and call its "
        "save_pretrained(), or convert it to 'safetensors', which keeps the model's own names",
        key_text(model), printable(obstacle->as_string())));
  }
  std::map<std::string, std::string> origins;
  std::vector<Edge> kept;
  std::vector<Edge> twins;
  for (const Edge& edge : std::exchange(part.vertices[kRoot].children, {})) {
    const std::string key = join_keys(model, edge.name);
    const TensorId tensor = part.vertices[edge.child].tensor;
    const Value* form = tensor == kNoId ? nullptr : forms.find(key, "published");
    if (form != nullptr && form->is_none()) {
      left_out[key] = "its library does not publish it";
    } else if (form != nullptr && form->kind() == Value::Kind::kList) {
      const std::vector<Cutout> cutouts = cutouts_in(*form);
      assembler.add(tensor, key, cutouts);
      for (const Cutout& cutout : cutouts) origins[cutout.name] = key;
    } else {
      const std::string name = form != nullptr ? form->as_string() : edge.name;
      (forms.find(key, "is_twin") != nullptr ? twins : kept).push_back({name, edge.child});
      origins[name] = key;
    }
  }
  for (const auto& [name, tensor] : assembler.finish())
    kept.push_back({name, part.add_tensor_vertex(tensor)});
  // Of tied tensors, the first name is the one that is written.
  kept.insert(kept.end(), twins.begin(), twins.end());
  part.vertices[kRoot].children = std::move(kept);
  return origins;
}

}  // namespace torchcairn
