#include "graph/inference.h"

#include <algorithm>
#include <array>
#include <set>

namespace torchcairn {
namespace {

bool is_named_as_model(const KeyEntry& entry) {
  return entry.edge->name == "model" || entry.edge->name == "state_dict";
}

bool is_named_as_average(const KeyEntry& entry, const Vertex& vertex) {
  if (entry.parent != 0) return false;
  if (entry.key == "state_dict_ema") return vertex.is_mapping() && !vertex.children.empty();
  return vertex.kind == VertexKind::kModule &&
         (entry.key == "ema" || entry.key.ends_with("_ema") || entry.key.starts_with("ema_"));
}

std::string in_lower_case(std::string text) {
  for (char& letter : text) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
  return text;
}

// "critic_ema" is no average of "model", but "g_ema" may be one of "generator".
bool may_average(std::string_view average, const std::string& model) {
  if (average == "ema" || average.ends_with("module")) return true;
  const std::string stem = in_lower_case(std::string(
      average.starts_with("ema_") ? average.substr(4) : average.substr(0, average.size() - 4)));
  constexpr auto kGeneral = std::to_array<std::string_view>(
      {"model", "state_dict", "net", "network", "weights", "params", "state"});
  return std::ranges::count(kGeneral, stem) > 0 ||
         in_lower_case(model).find(stem) != std::string::npos;
}

// Meters and metrics are modules too, but have only counts and sums.
bool could_be_model(const Graph& graph, const Vertex& vertex) {
  return vertex.kind == VertexKind::kModule && !vertex.type_name.starts_with("torchmetrics.") &&
         std::ranges::any_of(vertex.children, [&](const Edge& edge) {
           const Vertex& child = graph.vertices[edge.child];
           if (child.tensor != kNoId) return !graph.tensors[child.tensor].shape.empty();
           return !child.is_leaf() && !child.is_annex();
         });
}

// Whether the tensors under `key` are mostly named as others are, or there are no others.
bool copies_a_model(const Graph& graph, const std::vector<KeyEntry>& entries, std::string_view key,
                    const std::vector<std::string>& models) {
  std::vector<std::string_view> own;
  std::set<std::string_view> others;
  for (const KeyEntry& entry : entries) {
    if (graph.vertices[entry.vertex].tensor == kNoId) continue;
    const std::string_view name = last_segment(entry.key);
    const auto holds = [&](const std::string& model) { return is_under(entry.key, model); };
    if (is_under(entry.key, key)) {
      own.push_back(name);
    } else if (std::ranges::any_of(models, holds)) {
      others.insert(name);
    }
  }
  const auto shared = std::ranges::count_if(own, [&](auto name) { return others.contains(name); });
  return others.empty() || 2 * shared >= std::ssize(own);
}

std::multiset<Shape> shapes_under(const Graph& graph, const std::vector<KeyEntry>& entries,
                                  std::string_view key) {
  std::multiset<Shape> shapes;
  for (const KeyEntry& entry : entries) {
    const TensorId tensor = graph.vertices[entry.vertex].tensor;
    if (tensor != kNoId && is_under(entry.key, key)) shapes.insert(graph.tensors[tensor].shape);
  }
  return shapes;
}

// Such as a critic's target network, beside a model of other shapes.
bool averages_another(const Graph& graph, const std::vector<KeyEntry>& entries,
                      std::string_view average, std::string_view model,
                      const std::vector<std::string>& models) {
  if (models.size() < 2) return false;
  const std::multiset<Shape> shapes = shapes_under(graph, entries, average);
  const auto is_alike = [&](std::string_view it) {
    return shapes_under(graph, entries, it) == shapes;
  };
  return !is_alike(model) && std::ranges::any_of(models, is_alike);
}

}  // namespace

std::optional<std::string> default_inference_key(const Graph& graph,
                                                 const std::vector<KeyEntry>& entries,
                                                 const std::vector<std::string>& passed_over) {
  const auto is_passed_over = [&](const std::string& key) {
    return std::ranges::count(passed_over, key) > 0;
  };
  std::vector<std::string> modules;
  std::vector<std::string> models;
  std::vector<std::string> averages;
  std::optional<std::string> by_name;
  const std::vector<Edge>& top = graph.vertices[kRoot].children;
  const bool has_one_dict =
      top.size() == 1 && graph.vertices[top[0].child].kind == VertexKind::kDict;
  for (const KeyEntry& entry : entries) {
    const Vertex& vertex = graph.vertices[entry.vertex];
    if (is_passed_over(entry.key)) continue;
    if (vertex.type_name == kAveragedModelType) {
      std::string key = join_keys(entry.key, "module");
      if (!is_passed_over(key)) averages.push_back(std::move(key));
      continue;
    }
    const bool is_model = could_be_model(graph, vertex);
    if (vertex.kind == VertexKind::kModule && !vertex.children.empty())
      modules.push_back(entry.key);
    if (is_named_as_average(entry, vertex)) {
      if (is_model || vertex.kind != VertexKind::kModule) averages.push_back(entry.key);
    } else if (is_model) {
      models.push_back(entry.key);
    }
    // DCP's users often have all their state under one key.
    const bool is_at_top = entry.parent == 0 || (entry.parent == 1 && has_one_dict && !by_name);
    if (is_at_top && vertex.is_mapping() && is_named_as_model(entry)) {
      by_name = entry.key;
    }
  }
  std::vector<std::string> originals = models;
  if (by_name) originals.push_back(*by_name);
  std::optional<std::string> model = by_name || modules.size() != 1 ? by_name : modules[0];
  if (models.size() == 1 && (!by_name || modules.size() == 1)) model = models[0];
  for (const std::string& key : averages) {
    if (model && *model != key &&
        (!may_average(key, *model) || averages_another(graph, entries, key, *model, originals)))
      continue;
    if (key.ends_with("module") || copies_a_model(graph, entries, key, originals)) return key;
  }
  return model;
}

const KeyEntry* update_counter_of(const Graph& graph, const std::vector<KeyEntry>& entries,
                                  std::string_view key) {
  const std::string counter =
      join_keys(last_segment(key) == "module" ? parent_key(key) : key, "n_averaged");
  // Below that key lies rank 0's, if the ranks' counters have differed.
  const auto found = std::ranges::find_if(entries, [&](const KeyEntry& entry) {
    const TensorId tensor = graph.vertices[entry.vertex].tensor;
    return tensor != kNoId && graph.tensors[tensor].shape.empty() && is_under(entry.key, counter);
  });
  return found == entries.end() ? nullptr : &*found;
}

}  // namespace torchcairn
