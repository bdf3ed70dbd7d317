#include "cli/graphviz.h"

#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "cli/terminal.h"
#include "cli/tree.h"
#include "graph/keys.h"

namespace torchcairn::cli {
namespace {

constexpr size_t kLongestLabel = 80;

// Inside quotes, Graphviz still acts on backslashes and on HTML entities.
std::string dot_escaped(std::string_view text) {
  std::string out;
  for (const char letter : shortened(text, kLongestLabel)) {
    if (letter == '"' || letter == '\\') out += '\\';
    out += letter;
    if (letter == '&') out += "amp;";
  }
  return out;
}

class Drawing {
 public:
  Drawing(const Graph& graph, size_t depth) : graph_(graph) {
    std::vector<VertexId> level = {kRoot};
    drawn_.insert(name_of(kRoot));
    for (size_t steps = 0; !level.empty(); ++steps) {
      std::vector<VertexId> next;
      for (const VertexId id : level) {
        add_vertex(id, steps == depth);
        if (steps < depth) add_edges(id, next);
      }
      level = std::move(next);
    }
    add_slot_edges();
  }

  std::string to_string() const {
    return formatted("digraph checkpoint {{\n  rankdir=LR;\n  node [shape=box];\n{}}}\n", body_);
  }

 private:
  // Made of numbers alone, so nothing from the checkpoint is ever an identifier.
  std::string name_of(VertexId id) const {
    const Vertex& vertex = graph_.vertices[id];
    return vertex.kind == VertexKind::kTensor ? formatted("t{}", vertex.tensor)
                                              : formatted("n{}", id);
  }

  void add_vertex(VertexId id, bool is_cut) {
    const Vertex& vertex = graph_.vertices[id];
    std::string label;
    std::string_view style;
    if (vertex.kind == VertexKind::kTensor) {
      const TensorSpec& spec = graph_.tensors[vertex.tensor];
      label = dot_escaped(tensor_text(spec));
      if (!spec.layout.empty()) label += "\\n" + dot_escaped(spec.layout);
      style = "style=filled";
    } else if (vertex.kind == VertexKind::kValue) {
      label = dot_escaped(vertex.value.to_string());
      style = "shape=plaintext";
    } else {
      label =
          dot_escaped(container_text(vertex)) + (is_cut && !vertex.children.empty() ? " ..." : "");
      style = "style=rounded";
    }
    body_ += formatted("  {} [label=\"{}\", {}];\n", name_of(id), label, style);
  }

  void add_edges(VertexId id, std::vector<VertexId>& reached) {
    for (const Edge& edge : graph_.vertices[id].children) {
      const std::string child = name_of(edge.child);
      body_ +=
          formatted("  {} -> {} [label=\"{}\"];\n", name_of(id), child, dot_escaped(edge.name));
      if (drawn_.insert(child).second) reached.push_back(edge.child);
    }
  }

  void add_slot_edges() {
    const auto is_no_optimizer = [](const Vertex& vertex) {
      return vertex.kind != VertexKind::kOptimizer;
    };
    const std::vector<KeyEntry> entries = walk_keys(graph_, {.enters = is_no_optimizer});
    std::unordered_map<std::string_view, VertexId> parameters;
    for (const KeyEntry& entry : entries) {
      if (graph_.vertices[entry.vertex].kind == VertexKind::kTensor)
        parameters[entry.key] = entry.vertex;
    }
    for (const Vertex& vertex : graph_.vertices) {
      const VertexId state = vertex.kind == VertexKind::kOptimizer ? vertex.child("state") : kNoId;
      if (state == kNoId) continue;
      for (const Edge& slots : graph_.vertices[state].children) {
        if (slots.is_integer || !parameters.contains(slots.name)) continue;
        const std::string from = name_of(slots.child);
        const std::string to = name_of(parameters[slots.name]);
        if (!drawn_.contains(from) || !drawn_.contains(to)) continue;
        body_ += formatted("  {} -> {} [style=dashed, constraint=false];\n", from, to);
      }
    }
  }

  const Graph& graph_;
  std::unordered_set<std::string> drawn_;
  std::string body_;
};

}  // namespace

std::string graphviz_text(const Graph& graph, std::optional<size_t> depth) {
  return Drawing(graph, depth.value_or(SIZE_MAX)).to_string();
}

}  // namespace torchcairn::cli
