#include "graph/graph_union.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/text.h"
#include "graph/marks.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

std::string typed_name(const Edge& edge) { return (edge.is_integer ? "#" : "'") + edge.name; }

// The entries of `known`, then those of `more` that it lacks. A dict's entries are two items wide.
Value unite(const Value& known, const Value& more) {
  if (known == more || more.kind() != Value::Kind::kList) return known;
  if (known.kind() != Value::Kind::kList) return more;
  const size_t width = known.is_dict() ? 2 : 1;
  Value::List items = known.as_list();
  std::set<std::string> names;
  for (size_t i = 0; i < items.size(); i += width) names.insert(items[i].to_string());
  const Value::List& extra = more.as_list();
  for (size_t i = 0; i + width <= extra.size(); i += width) {
    if (!names.insert(extra[i].to_string()).second) continue;
    for (size_t part = 0; part < width; ++part) items.push_back(extra[i + part]);
  }
  return Value::list(std::move(items)).with_type(known.type());
}

bool are_arranged_alike(const Vertex& a, const Vertex& b) {
  const auto parts = [](const Edge& edge) { return std::tie(edge.name, edge.child); };
  return a.kind == b.kind && a.type_name == b.type_name && a.value == b.value &&
         std::ranges::equal(a.children, b.children, {}, parts, parts);
}

// In a copy of a state dict, only the name tells that a tensor is a buffer.
bool is_running_statistic(std::string_view name) {
  const std::string_view last = last_segment(name);
  return last == "running_mean" || last == "running_var" || last == "num_batches_tracked";
}

}  // namespace

// Walks one rank's graph beside the union.
class GraphUnion::Addition {
 public:
  Addition(GraphUnion& whole, const Graph& local, int rank, const std::vector<bool>& is_shard)
      : whole_(whole), graph_(whole.graph_), local_(local), is_shard_(is_shard), rank_(rank) {
    for (auto& places : place_of_) places.assign(local.vertices.size(), kNoId);
    for (auto& tensors : merged_tensor_) tensors.assign(local.tensors.size(), kNoId);
  }

  VertexLinks run() && {
    add(kRoot, graph_.vertices.empty() ? kNoId : kRoot, {});
    for (size_t next = 0; next < queue_.size(); ++next) add_children(queue_[next]);
    return std::move(links_);
  }

 private:
  // Where a vertex lies.
  struct Context {
    VertexId parent = kNoId;
    std::string_view name{};
    bool is_per_rank = false;
    bool is_in_object = false;
    bool is_in_generator = false;
    // Of an optimizer, how many levels from here down list its parameters, groups and options.
    int optimizer_levels = 0;
  };
  struct Container {
    VertexId local;
    VertexId merged;
    Context context;
  };

  // Returns the place of the vertex, which is new if it has none yet.
  VertexId add(VertexId id, VertexId place, Context context) {
    const Vertex& vertex = local_.vertices[id];
    VertexId& first_place = place_of_.at(context.is_per_rank)[id];
    // All empty tuples are one object, which says nothing of how other ranks share theirs.
    if (first_place != kNoId && !(vertex.kind == VertexKind::kTuple && vertex.children.empty())) {
      if (place == kNoId || place == first_place) return first_place;
      if (!further_places_.emplace(id, place).second) return place;
    }
    VertexId merged = place == kNoId ? kNoId : find_alike(id, place);
    if (merged == kNoId) {
      merged = copy(id, context);
      if (place != kNoId) whole_.alternatives_[place].push_back(merged);
    }
    if (place == kNoId) place = merged;
    if (first_place == kNoId) first_place = place;

    context.is_in_generator |= vertex.has_role(Role::kGenerator);
    // Pipeline stages each have a part of a module.
    context.is_in_object = (context.is_in_object || vertex.type_name.starts_with(kStateOfType)) &&
                           vertex.kind != VertexKind::kModule;
    note_facts(id, merged, context);
    if (vertex.is_leaf()) {
      whole_.facts_[merged].ranks.push_back(rank_);
      add_leaf(id, merged, context.is_per_rank);
    } else {
      queue_.push_back({id, merged, context});
    }
    return place;
  }

  bool is_shard(const Vertex& vertex) const {
    return vertex.tensor < is_shard_.size() && is_shard_[vertex.tensor];
  }

  bool is_alike(const Vertex& own, const Vertex& known) const {
    const auto is_either = [&](VertexKind kind) { return own.kind == kind || known.kind == kind; };
    if ((own.type_name == kAbsentType) != (known.type_name == kAbsentType)) return false;
    if (own.is_mapping() && known.is_mapping() && !is_either(VertexKind::kComposite)) return true;
    if (own.kind != known.kind) return false;
    if (own.kind == VertexKind::kTensor) {
      const TensorSpec& spec = local_.tensors[own.tensor];
      const TensorSpec& other = graph_.tensors[known.tensor];
      return spec.dtype == other.dtype && spec.shape == other.shape && own.value == known.value;
    }
    return own.type_name == known.type_name &&
           (own.kind != VertexKind::kComposite || own.value == known.value);
  }

  // The vertex at the place that a rank's own is like, or kNoId.
  VertexId find_alike(VertexId id, VertexId place) const {
    const Vertex& own = local_.vertices[id];
    if (is_alike(own, graph_.vertices[place])) return place;
    if (is_shard(own) || whole_.facts_[place].is_shard) {
      throw MismatchError(
          formatted("{} is {} on rank {} but {} on rank {}, so its shards make no whole",
                    key_text(whole_.key_of(place)), graph_.describe(place),
                    whole_.facts_[place].ranks.at(0), local_.describe(id), rank_));
    }
    if (const auto known = whole_.alternatives_.find(place); known != whole_.alternatives_.end()) {
      for (const VertexId other : known->second) {
        if (is_alike(own, graph_.vertices[other])) return other;
      }
    }
    return kNoId;
  }

  VertexId copy(VertexId id, const Context& context) {
    const Vertex& vertex = local_.vertices[id];
    const VertexId merged =
        graph_.add({.kind = vertex.kind, .value = vertex.value, .type_name = vertex.type_name});
    whole_.facts_.push_back({context.parent, std::string(context.name)});
    // One that has a number of ranks comes from a checkpoint that is being converted.
    if (vertex.kind == VertexKind::kPerRank && vertex.value.is_none())
      graph_.vertices[merged].value = whole_.world_size_;
    if (!context.is_per_rank &&
        (vertex.has_role(Role::kGenerator) || vertex.kind == VertexKind::kComposite))
      whole_.wholes_.push_back(merged);
    return merged;
  }

  void note_facts(VertexId id, VertexId merged, const Context& context) {
    const Vertex& vertex = local_.vertices[id];
    Facts& facts = whole_.facts_[merged];
    facts.is_in_object = context.is_in_object;
    facts.is_shard |= is_shard(vertex);
    if (context.is_in_generator) {
      facts.type = kGeneratorsType;
    } else if (vertex.tensor != kNoId && (local_.tensors[vertex.tensor].traits.buffer ||
                                          is_running_statistic(context.name))) {
      facts.type = kBuffersType;
    }
  }

  void add_leaf(VertexId id, VertexId merged, bool is_per_rank) {
    const Vertex& vertex = local_.vertices[id];
    Vertex& known = graph_.vertices[merged];
    links_.emplace_back(id, merged);
    if (vertex.type_name == kParameterListType) known.value = unite(known.value, vertex.value);
    if (vertex.kind != VertexKind::kTensor) return;
    TensorId& tensor = merged_tensor_.at(is_per_rank)[vertex.tensor];
    if (tensor == kNoId && known.tensor == kNoId) {
      tensor = graph_.add_tensor(local_.tensors[vertex.tensor]);
      whole_.tied_to_.push_back(tensor);
    }
    if (tensor == kNoId) tensor = known.tensor;
    if (known.tensor == kNoId) known.tensor = tensor;
    const TensorId a = whole_.tie_root(tensor);
    const TensorId b = whole_.tie_root(known.tensor);
    whole_.tied_to_[std::max(a, b)] = std::min(a, b);
  }

  static Context context_below(const Container& container, const Vertex& vertex, const Edge& edge) {
    Context context = container.context;
    context.parent = container.merged;
    context.name = edge.name;
    context.is_per_rank |= vertex.kind == VertexKind::kPerRank && vertex.value.is_none();
    context.optimizer_levels = std::max(context.optimizer_levels - 1, 0);
    if (vertex.kind == VertexKind::kOptimizer)
      context.optimizer_levels = edge.name == "param_groups" ? 2 : int{edge.name == "state"};
    return context;
  }

  void add_children(Container container) {
    const Vertex& vertex = local_.vertices[container.local];
    const VertexId merged = container.merged;
    const bool is_first = whole_.facts_[merged].ranks.empty();
    const size_t known_count = graph_.vertices[merged].children.size();
    const bool is_compared = !is_first && !is_united(container);
    Vertex own{.kind = vertex.kind, .value = vertex.value, .type_name = vertex.type_name};
    for (size_t position = 0; position < vertex.children.size(); ++position) {
      Edge edge = vertex.children[position];
      if (vertex.kind == VertexKind::kPerRank && vertex.value.is_none())
        edge = {std::to_string(rank_), edge.child, true};
      const VertexId known = is_first ? kNoId : whole_.find_child(merged, edge, position);
      edge.child = add(edge.child, known, context_below(container, vertex, edge));
      if (is_compared) own.children.push_back(edge);
      if (known == kNoId) graph_.vertices[merged].children.push_back(std::move(edge));
    }
    if (is_compared) note_arrangement(merged, known_count, std::move(own));
    whole_.facts_[merged].ranks.push_back(rank_);
    if (vertex.kind == VertexKind::kOptimizer && whole_.world_size_ > 1)
      add_stage(whole_.stages_[merged], local_, vertex, rank_);
    if (vertex.kind == VertexKind::kModule || vertex.kind == VertexKind::kObject) {
      Vertex& known = graph_.vertices[merged];
      known.value = unite(known.value, vertex.value);
      if (vertex.kind == VertexKind::kObject) known.kind = vertex.kind;
    }
  }

  // A restore asks for the children of these by name, so who had which need not be known.
  bool is_united(const Container& container) const {
    const auto is_either = [&](VertexKind kind) {
      return local_.vertices[container.local].kind == kind ||
             graph_.vertices[container.merged].kind == kind;
    };
    return container.context.optimizer_levels > 0 || is_either(VertexKind::kModule) ||
           is_either(VertexKind::kOptimizer) || is_either(VertexKind::kPerRank);
  }

  // The ranks so far had the first `known_count` children of `merged`.
  void note_arrangement(VertexId merged, size_t known_count, Vertex own) {
    const auto add_variant = [&](Vertex vertex, std::vector<int> ranks) {
      whole_.facts_.emplace_back();
      whole_.arrangements_[merged].push_back({graph_.add(std::move(vertex)), std::move(ranks)});
    };
    if (!whole_.arrangements_.contains(merged)) {
      const Vertex& known = graph_.vertices[merged];
      if (known.children.size() == known_count && are_arranged_alike(own, known)) return;
      Vertex earlier = known;
      earlier.children.resize(known_count);
      add_variant(std::move(earlier), whole_.facts_[merged].ranks);
    }
    for (Variant& variant : whole_.arrangements_[merged]) {
      if (!are_arranged_alike(own, graph_.vertices[variant.vertex])) continue;
      variant.ranks.push_back(rank_);
      return;
    }
    add_variant(std::move(own), {rank_});
  }

  GraphUnion& whole_;
  Graph& graph_;
  const Graph& local_;
  const std::vector<bool>& is_shard_;
  int rank_;
  std::vector<Container> queue_;
  VertexLinks links_;
  // Outside and inside per-rank state.
  std::array<std::vector<VertexId>, 2> place_of_;
  std::array<std::vector<TensorId>, 2> merged_tensor_;
  std::set<std::pair<VertexId, VertexId>> further_places_;
};

GraphUnion::VertexLinks GraphUnion::add(const Graph& local, int rank,
                                        const std::vector<bool>& is_shard) {
  if (graph_.vertices.empty()) {
    graph_.vertices.reserve(local.vertices.size());
    facts_.reserve(local.vertices.size());
  }
  return Addition(*this, local, rank, is_shard).run();
}

GraphUnion::Result GraphUnion::finish() {
  merge_tied_tensors();
  drop_absences();
  std::vector<RankDifference> differences = list_differences();
  std::vector<std::string_view> types;
  types.reserve(facts_.size());
  for (const Facts& facts : facts_) types.push_back(facts.type);
  std::erase_if(stages_, [](const auto& each) { return !are_pipeline_stages(each.second); });
  return {std::move(graph_), std::move(differences), std::move(wholes_), std::move(types),
          std::move(stages_)};
}

void GraphUnion::merge_tied_tensors() {
  std::vector<TensorSpec> kept;
  std::vector<TensorId> final_ids;
  kept.reserve(graph_.tensors.size());
  for (TensorId tensor = 0; tensor < graph_.tensors.size(); ++tensor) {
    const TensorId root = tie_root(tensor);
    final_ids.push_back(root == tensor ? static_cast<TensorId>(kept.size()) : final_ids[root]);
    if (root == tensor) kept.push_back(std::move(graph_.tensors[tensor]));
  }
  graph_.tensors = std::move(kept);
  for (Vertex& vertex : graph_.vertices) {
    if (vertex.tensor != kNoId) vertex.tensor = final_ids[vertex.tensor];
  }
}

void GraphUnion::drop_absences() {
  const auto is_absent = [&](VertexId id) { return graph_.vertices[id].type_name == kAbsentType; };
  for (Vertex& vertex : graph_.vertices) {
    std::erase_if(vertex.children, [&](const Edge& edge) {
      return is_absent(edge.child) && !alternatives_.contains(edge.child);
    });
  }
  for (Vertex& vertex : graph_.vertices) {
    if (vertex.type_name == kAbsentType) vertex.type_name.clear();
  }
}

// A vertex's own differences come first, and then its place's.
std::vector<RankDifference> GraphUnion::list_differences() {
  std::vector<RankDifference> differences;
  for (auto& [id, variants] : arrangements_) {
    const Vertex& vertex = graph_.vertices[id];
    std::vector<VertexId> vertices;
    for (const Variant& variant : variants) vertices.push_back(variant.vertex);
    const bool is_free = !facts_[id].is_in_object || vertex.is_annex();
    const bool are_parts = vertex.is_mapping() && facts_[id].type == kVaryingType &&
                           (is_free || is_unitable(graph_, id, vertices));
    differences.push_back({id, are_parts ? kPartsType : facts_[id].type, std::move(variants)});
  }
  for (const auto& [place, others] : alternatives_) {
    RankDifference& difference = differences.emplace_back(place, facts_[place].type);
    difference.variants.push_back({place, facts_[place].ranks});
    for (const VertexId other : others) {
      difference.variants.push_back({other, facts_[other].ranks});
      if (difference.type == kVaryingType) difference.type = facts_[other].type;
    }
  }
  return differences;
}

VertexId GraphUnion::find_child(VertexId parent, const Edge& edge, size_t likely_position) {
  const std::vector<Edge>& children = graph_.vertices[parent].children;
  if (likely_position < children.size() && children[likely_position].name == edge.name &&
      children[likely_position].is_integer == edge.is_integer) {
    return children[likely_position].child;
  }
  auto& by_name = children_by_name_[parent];
  for (size_t i = by_name.size(); i < children.size(); ++i) {
    by_name.emplace(typed_name(children[i]), children[i].child);
  }
  const auto found = by_name.find(typed_name(edge));
  return found == by_name.end() ? kNoId : found->second;
}

std::string GraphUnion::key_of(VertexId id) const {
  std::string key;
  for (; facts_[id].parent != kNoId; id = facts_[id].parent) key = join_keys(facts_[id].name, key);
  return key;
}

TensorId GraphUnion::tie_root(TensorId tensor) const {
  while (tied_to_[tensor] != tensor) tensor = tied_to_[tensor];
  return tensor;
}

}  // namespace torchcairn
