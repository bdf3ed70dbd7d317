#include "base/text.h"
#include "cli/commands.h"
#include "cli/graphviz.h"
#include "cli/input.h"
#include "cli/json.h"
#include "cli/terminal.h"
#include "cli/tree.h"
#include "restore/load.h"

namespace torchcairn::cli {
namespace {

Json text_or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }

Json contents_json(const Input& input, const Summary& summary, const Graph& graph) {
  const KeyIndex keys(graph);
  // The objects are appended to, because operator[] would search through all earlier keys.
  Json::object_t tensors;
  Json::object_t values;
  Json::object_t assets;
  for (const KeyEntry& entry : keys.entries()) {
    const Vertex& vertex = graph.vertices[entry.vertex];
    if (vertex.kind == VertexKind::kValue) values.emplace_back(entry.key, json_of(vertex.value));
    if (vertex.kind != VertexKind::kTensor) continue;
    const TensorSpec& spec = graph.tensors[vertex.tensor];
    const std::string_view first = keys.key_of(vertex.tensor);
    tensors.emplace_back(entry.key, Json{{"dtype", dtype_name(spec.dtype)},
                                         {"stored_dtype", dtype_name(spec.stored_dtype)},
                                         {"shape", spec.shape},
                                         {"bytes", spec.stored_bytes()},
                                         {"layout", text_or_null(spec.layout)},
                                         {"tied_to", first == entry.key ? Json() : Json(first)}});
  }
  for (const AssetFile& asset : input.source().assets())
    assets.emplace_back(asset.name, asset.size);

  Json json = {{"path", input.path()},
               {"format", format_name(input.format())},
               {"producer", text_or_null(summary.producer)},
               {"step", summary.record ? Json(summary.record->step) : Json()},
               {"inference", or_null(summary.inference)}};
  json.update(summary_json(summary));
  json["assets"] = std::move(assets);
  json["tensors"] = std::move(tensors);
  json["values"] = std::move(values);
  return json;
}

std::string heading(const Input& input, const Summary& summary, bool all) {
  Table table("ll");
  const auto add = [&](const std::string& name, const std::string& text) {
    if (!text.empty()) table.add({name, all ? text : shortened(text, 200)});
  };
  add("path", input.path());
  add("format", std::string(format_name(input.format())));
  add("saved", time_text(summary.time));
  add("by", summary.producer +
                (summary.world_size > 1 ? " on " + count_text(summary.world_size, "rank") : ""));
  if (const auto& record = summary.record) {
    std::string position = Position{record->step, record->recovery}.to_string();
    if (record->resumed_from) position += formatted(", resumed from {}", *record->resumed_from);
    add("at", position);
    std::vector<std::string> metrics;
    for (const auto& [name, number] : record->metrics) {
      metrics.push_back(formatted("{} {:.6g}", name, number));
    }
    add("metrics", join(metrics, ", "));
  }
  add("holds", formatted("{}, {}", count_text(summary.tensor_count, "tensor"),
                         size_text(summary.tensor_bytes)));
  add("stored as", delta_text(summary));
  add("trimmed of", join(summary.trimmed, ", "));
  add("inference", summary.inference.value_or(""));
  if (!summary.metadata.is_none()) add("metadata", summary.metadata.to_string());
  std::vector<std::string> assets;
  for (const AssetFile& asset : input.source().assets()) {
    assets.push_back(formatted("{} ({})", asset.name, size_text(asset.size)));
  }
  add("assets", join(assets, ", "));
  return table.to_string();
}

}  // namespace

ExitCode show(const ShowOptions& options, const Common& common) {
  const Input input(only_address(options.path, common), common);
  const Graph graph = input.part(common);
  Summary summary = input.source().summary();
  summary.inference = recorded_weights_key(input.source());
  if (options.graphviz) {
    print(graphviz_text(graph, options.depth));
  } else if (common.json) {
    print_json(contents_json(input, summary, graph));
  } else {
    print(heading(input, summary, options.all) + "\n" +
          tree_text(graph, options.depth, options.all));
  }
  return ExitCode::kSuccess;
}

}  // namespace torchcairn::cli
