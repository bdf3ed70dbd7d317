// Graphs written as nested calls, and what match() makes of them as text.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <memory>

#include "base/text.h"
#include "match/match.h"

namespace torchcairn::test {

// A vertex and all below it. Copies are the same object, so a tensor that is used twice is tied.
class Thing {
 public:
  using Children = std::vector<std::pair<std::string, Thing>>;

  Thing(std::convertible_to<Value> auto const& value) : Thing(Vertex{.value = value}, {}) {}
  Thing(Vertex vertex, Children children, TensorSpec spec = {})
      : parts_(new Parts{std::move(vertex), std::move(children), std::move(spec)}) {}

  Thing with(VertexTraits traits) && {
    parts_->vertex.traits = traits;
    return *this;
  }
  Thing of_type(std::string_view name) && {
    parts_->vertex.type_name = name;
    return *this;
  }

  bool is_tensor() const { return parts_->vertex.kind == VertexKind::kTensor; }
  // Another vertex for the same tensor.
  Thing alias() const { return {{.kind = VertexKind::kTensor}, {{"", *this}}}; }

  Graph graph() const {
    Graph graph;
    std::map<const Parts*, VertexId> added;
    add_to(graph, added);
    return graph;
  }

 private:
  struct Parts {
    Vertex vertex;
    Children children;
    TensorSpec spec;
  };

  VertexId add_to(Graph& graph, std::map<const Parts*, VertexId>& added) const {
    if (added.contains(parts_.get())) return added[parts_.get()];
    const VertexId id = added[parts_.get()] = graph.add(parts_->vertex);
    if (is_tensor()) {
      const VertexId first =
          parts_->children.empty() ? id : parts_->children[0].second.add_to(graph, added);
      graph.vertices[id].tensor =
          first == id ? graph.add_tensor(parts_->spec) : graph.vertices[first].tensor;
      return id;
    }
    for (const auto& [name, thing] : parts_->children) {
      const VertexId child = thing.add_to(graph, added);
      graph.vertices[id].children.push_back({name, child, parse_int(name).has_value()});
    }
    return id;
  }

  std::shared_ptr<Parts> parts_;
};

inline Thing tensor(TensorSpec spec) {
  return {{.kind = VertexKind::kTensor}, {}, std::move(spec)};
}
inline Thing tensor(int64_t size = 2, DType dtype = DType::kFloat32, TensorTraits traits = {}) {
  return tensor({.dtype = dtype, .stored_dtype = dtype, .shape = {size}, .traits = traits});
}

inline Thing dict(Thing::Children children) {
  return {{.kind = VertexKind::kDict}, std::move(children)};
}
inline Thing module(Thing::Children children) {
  return {{.kind = VertexKind::kModule}, std::move(children)};
}

inline Thing numbered(Vertex vertex, const std::vector<Thing>& items) {
  Thing::Children children;
  for (const Thing& item : items) children.emplace_back(std::to_string(children.size()), item);
  return {std::move(vertex), std::move(children)};
}
inline Thing list(const std::vector<Thing>& items) {
  return numbered({.kind = VertexKind::kList}, items);
}
inline Thing tuple(const std::vector<Thing>& items) {
  return numbered({.kind = VertexKind::kTuple}, items);
}
// Saved state has an item for each rank. Live state has only its own.
inline Thing per_rank(const std::vector<Thing>& items) {
  return numbered({.kind = VertexKind::kPerRank, .value = items.size()}, items);
}

// The lists that are not empty: "restored a b; missing c".
inline std::string lists_of(const Status& status) {
  std::vector<std::string> parts;
  const auto add = [&](std::string_view name, const std::vector<std::string>& keys) {
    if (!keys.empty()) parts.push_back(formatted("{} {}", name, join(keys, " ")));
  };
  add("restored", status.restored);
  add("cast", status.cast);
  add("missing", status.missing);
  add("mismatched", status.mismatched);
  add("unused", status.unused);
  add("pending", status.pending);
  return join(parts, "; ");
}

// Matches two things. A read is written as "<saved key> -> <destination>", where that is a live
// key, "like <live key>", "beside <live key>" or "new", with " as <dtype>" if it converts.
class Matched {
 public:
  Matched(const Thing& saved, const Thing& live, MatchOptions options = {})
      : saved_(saved.graph()), live_(live.graph()) {
    if (!options.same_contents) options.same_contents = [](TensorId, TensorId) { return false; };
    name_parameters(saved_);
    match_ = match(saved_, live_, name_parameters(live_), options);
  }

  const Status& status() const { return match_.status; }
  std::string lists() const { return lists_of(status()); }
  std::string reason(const std::string& key) const { return status().reasons.at(key); }

  // Sorted, and joined by commas.
  std::string reads() const {
    std::vector<std::string> texts;
    for (const TensorRead& read : match_.reads) texts.push_back(text_of(read));
    return sorted(std::move(texts));
  }

  // The same, for "<live key> = <result>". A tensor in a result is its read, in angle brackets.
  std::string deliveries() const {
    std::vector<std::string> texts;
    for (const Delivery& delivery : match_.deliveries)
      texts.push_back(formatted("{} = {}", delivery.key, text_of(delivery.result)));
    return sorted(std::move(texts));
  }

  // One child of the result that the live key gets.
  std::string delivered(std::string_view key, std::string_view child) const {
    const auto found = std::ranges::find(match_.deliveries, key, &Delivery::key);
    if (found == match_.deliveries.end()) return "nothing";
    return text_of(match_.results.vertices[found->result].child(child));
  }

 private:
  static std::string sorted(std::vector<std::string> texts) {
    std::ranges::sort(texts);
    return join(texts, ", ");
  }

  static std::string key_of(const Graph& graph, TensorId tensor, const WalkOptions& walk) {
    const KeyIndex keys(graph, walk);
    return std::ranges::count(keys.tensors(), tensor) > 0 ? std::string(keys.key_of(tensor)) : "?";
  }

  std::string text_of(const TensorRead& read) const {
    constexpr auto kWords = std::to_array({"", "like ", "beside ", "new"});
    std::string text = key_of(saved_, read.saved, {}) + " -> ";
    text += kWords.at(static_cast<size_t>(read.destination));
    if (read.live != kNoId) text += key_of(live_, read.live, {.choose_rank = own_rank});
    if (read.dtype == saved_.tensors[read.saved].dtype) return text;
    return formatted("{} as {}", text, dtype_name(read.dtype));
  }

  std::string text_of(VertexId result) const {
    const Vertex& vertex = match_.results.vertices.at(result);
    if (vertex.kind == VertexKind::kValue) return vertex.value.to_string();
    if (vertex.kind == VertexKind::kTensor)
      return formatted("<{}>", text_of(match_.reads.at(vertex.tensor)));
    std::vector<std::string> items;
    for (const Edge& edge : vertex.children)
      items.push_back((vertex.is_sequence() ? "" : edge.name + ": ") + text_of(edge.child));
    return vertex.is_sequence() ? formatted("[{}]", join(items, ", "))
                                : formatted("{{{}}}", join(items, ", "));
  }

  Graph saved_;
  Graph live_;
  Match match_;
};

}  // namespace torchcairn::test
