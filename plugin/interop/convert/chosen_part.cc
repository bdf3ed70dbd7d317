#include "interop/convert/chosen_part.h"

#include <algorithm>

#include "checkpoint/load.h"
#include "graph/exclusion.h"
#include "graph/partial_weights.h"
#include "graph/ranks.h"
#include "interop/convert/publishing.h"
#include "interop/foreign_keys.h"
#include "interop/hub/configs.h"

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
  for (Node& node : graph.nodes)
    std::erase_if(node.children, [&](const Edge& it) { return graph.nodes[it.child].is_annex(); });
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
  Node& root = graph.nodes[kRoot];
  if (!root.is_mapping() || root.children.empty()) return;
  if (const Value* name = forms.find(weights_key, "class")) model_class = name->as_string();
  if (forms.find(weights_key, "library") != nullptr) {
    origins = publish(graph, weights_key, forms, assembler.value(), left_out);
  } else {
    inner_model = forms.first_with("library", weights_key);
    drop_wrappers(root);
  }
}

}  // namespace torchcairn
