#include "graph/renaming.h"

#include <set>

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

class Mover {
 public:
  Mover(const Graph& graph, const Renames& renames)
      : graph_(graph),
        renames_(renames),
        entries_(walk_keys(graph, {.enters = can_lose_children})),
        moved_(graph) {}

  Graph run() && {
    // The vertices of `graph` stay in place, for what is taken whole to point to.
    moved_.vertices[kRoot] = {.kind = VertexKind::kDict};
    const Vertex& root = graph_.vertices[kRoot];
    const bool root_stays = renames_.apply("").empty();
    if (can_lose_children(root) && (root_stays || root.kind == VertexKind::kModule)) {
      moved_.vertices[kRoot] = hollow(entries_[0], "");
      if (!root_stays) moved_.vertices[kRoot].type_name.clear();
    }
    mappings_[""] = kRoot;
    for (EntryId id = 0; id < entries_.size(); ++id) place(id);
    drop_emptied(kRoot);
    return std::move(moved_);
  }

 private:
  static bool can_lose_children(const Vertex& vertex) {
    return (vertex.kind == VertexKind::kDict || vertex.kind == VertexKind::kModule) &&
           !vertex.is_annex();
  }

  // The entry's vertex without children, for its new `key`. A module's versions follow their paths.
  Vertex hollow(const KeyEntry& entry, std::string_view key) const {
    Vertex vertex = graph_.vertices[entry.vertex];
    vertex.children.clear();
    if (vertex.kind != VertexKind::kModule || !vertex.value.is_dict()) return vertex;
    std::map<std::string, Value> versions;
    for (auto& [path, version] : vertex.value.items()) {
      const std::string moved = renames_.apply(join_keys(entry.key, path));
      if (!is_under(moved, key)) continue;
      // One that has moved takes the place of one that was excluded to make way.
      const std::string_view place = relative_key(moved, key);
      Value& known = versions[std::string(place)];
      if (known.is_none() || place != path) known = std::move(version);
    }
    vertex.value = Value::dict({versions.begin(), versions.end()});
    return vertex;
  }

  void place(EntryId id) {
    const KeyEntry& entry = entries_[id];
    const Vertex& vertex = graph_.vertices[entry.vertex];
    const std::string key = renames_.apply(entry.key);
    if (id == 0 && can_lose_children(vertex)) return;
    if (entry.children().empty()) {
      if (!vertex.is_leaf() && renames_.reaches_into(entry.key)) {
        throw InvalidArgumentError(formatted("{} is {}, which can be renamed only as a whole",
                                             key_text(entry.key), graph_.describe(entry.vertex)));
      }
      if (!vertex.is_annex() || mappings_.contains(parent_key(key)))
        attach(key, vertex.kind == VertexKind::kOptimizer ? optimizer(vertex) : copy_of(entry),
               entry);
    } else if (key.empty()) {
      moved_.vertices[kRoot].kind = vertex.kind;
      moved_.vertices[kRoot].value = hollow(entry, key).value;
      moved_.vertices[kRoot].type_name = vertex.type_name;
    } else if (!mappings_.contains(key)) {
      const VertexId mapping = moved_.add(hollow(entry, key));
      attach(key, mapping, entry);
      mappings_[key] = mapping;
      hollowed_.insert(mapping);
    }
  }

  VertexId copy_of(const KeyEntry& entry) {
    return entry.vertex == kRoot ? moved_.add(graph_.vertices[kRoot]) : entry.vertex;
  }

  void attach(const std::string& key, VertexId vertex, const KeyEntry& entry) {
    if (key.empty()) {
      throw InvalidArgumentError(
          formatted("renaming leaves {} without a key", key_text(entry.key)));
    }
    std::string_view above = parent_key(key);
    while (!mappings_.contains(above)) above = parent_key(above);
    const std::string name(relative_key(key, above));
    const bool is_integer =
        entry.edge != nullptr && entry.edge->is_integer && entry.edge->name == name;
    const auto [known, is_new] = placed_.emplace(key, &entry);
    const KeyEntry& rival = *known->second;
    if (!is_new && rival.children().empty() && entry.children().empty()) {
      if (rival.vertex == entry.vertex || (graph_.vertices[entry.vertex].is_leaf() &&
                                           same_leaf(graph_, rival.vertex, entry.vertex)))
        return;
      throw InvalidArgumentError(formatted("{} and {} would both have the key {}. Exclude one",
                                           quote(rival.key), quote(entry.key), quote(key)));
    }
    moved_.vertices[mappings_.find(above)->second].children.push_back({name, vertex, is_integer});
  }

  VertexId optimizer(Vertex vertex) {
    for (Edge& part : vertex.children) {
      Vertex copy = graph_.vertices[part.child];
      for (Edge& edge : copy.children) {
        if (part.name == "state" && !edge.is_integer) edge.name = renames_.apply(edge.name);
        if (part.name == "param_groups") edge.child = group(graph_.vertices[edge.child]);
      }
      part.child = moved_.add(std::move(copy));
    }
    return moved_.add(std::move(vertex));
  }

  VertexId group(Vertex vertex) {
    for (Edge& edge : vertex.children) {
      Vertex list = graph_.vertices[edge.child];
      if (edge.name != "params" || list.value.kind() != Value::Kind::kList) continue;
      Value::List names = list.value.as_list();
      for (Value& name : names) {
        if (name.kind() == Value::Kind::kString) name = renames_.apply(name.as_string());
      }
      list.value = Value::list(std::move(names)).with_type(list.value.type());
      edge.child = moved_.add(std::move(list));
    }
    return moved_.add(std::move(vertex));
  }

  // Says whether nothing is left in the mapping.
  bool drop_emptied(VertexId mapping) {
    std::erase_if(moved_.vertices[mapping].children, [&](const Edge& edge) {
      return hollowed_.contains(edge.child) && drop_emptied(edge.child);
    });
    return moved_.vertices[mapping].children.empty();
  }

  const Graph& graph_;
  const Renames& renames_;
  std::vector<KeyEntry> entries_;
  Graph moved_;
  std::map<std::string, VertexId, std::less<>> mappings_;  // By their new keys, like the next.
  std::map<std::string, const KeyEntry*> placed_;
  std::set<VertexId> hollowed_;
};

}  // namespace

Graph with_new_keys(const Graph& graph, const Renames& renames) {
  return Mover(graph, renames).run();
}

}  // namespace torchcairn
