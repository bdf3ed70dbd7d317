#include "interop/convert/publishing.h"

#include <algorithm>

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {

std::string model_within(const Graph& saved, const PublishedForms& forms,
                         const std::string& weights) {
  std::optional<std::string> common;
  for (const KeyEntry& entry : walk_keys(saved)) {
    if (saved.nodes[entry.node].tensor == kNoId || entry.is_optional ||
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
  for (const Edge& edge : std::exchange(part.nodes[kRoot].children, {})) {
    const std::string key = join_keys(model, edge.name);
    const TensorId tensor = part.nodes[edge.child].tensor;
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
    kept.push_back({name, part.add_tensor_node(tensor)});
  // Of tied tensors, the first name is the one that is written.
  kept.insert(kept.end(), twins.begin(), twins.end());
  part.nodes[kRoot].children = std::move(kept);
  return origins;
}

}  // namespace torchcairn
