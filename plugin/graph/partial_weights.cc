#include "graph/partial_weights.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

bool is_named_like_scales(std::string_view key) {
  const std::string_view name = last_segment(key);
  return name.find("scale") != name.npos || name == "absmax" || name == "SCB";
}

// Codes of a few bits are packed into 32.
bool could_be_codes(std::string_view key, DType dtype) {
  return dtype != DType::kBool && !is_named_like_scales(key) &&
         (element_size(dtype) == 1 || dtype == DType::kInt32);
}

}  // namespace

std::vector<ScaledCodes> scaled_codes_among(const std::map<std::string, DType>& keys) {
  std::map<std::string_view, std::string_view> codes_by_module;
  for (const auto& [key, dtype] : keys) {
    if (!could_be_codes(key, dtype)) continue;
    codes_by_module[key] = key;  // bitsandbytes keeps them below the weight.
    std::string_view& known = codes_by_module[parent_key(key)];
    if (known.empty() || is_floating(dtype)) known = key;
  }
  std::vector<ScaledCodes> found;
  for (const auto& [key, dtype] : keys) {
    const auto codes = codes_by_module.find(parent_key(key));
    if (is_named_like_scales(key) && codes != codes_by_module.end())
      found.push_back({std::string(codes->second), key});
  }
  return found;
}

void check_is_no_slice(const Graph& graph, std::string_view path) {
  const std::vector<Edge>& top = graph.vertices[kRoot].children;
  if (std::ranges::count(top, "checkpoint_version", &Edge::name) == 0) return;
  for (const KeyEntry& entry : walk_keys(graph)) {
    const Value& size = graph.vertices[entry.vertex].value;
    if (parent_key(entry.key) != "args" || !entry.key.ends_with("_model_parallel_size") ||
        size.kind() != Value::Kind::kInt || size.as_int() <= 1)
      continue;
    throw UnsupportedError(
        formatted("{} has only one rank's part of the model: its {} is {}. Merge the ranks' files "
                  "with Megatron's own converter first, or read this part with load",
                  quote(path), quote(entry.key), size.as_int()));
  }
}

}  // namespace torchcairn
