#include <algorithm>
#include <array>

#include "base/dtype.h"
#include "base/language.h"
#include "base/limits.h"
#include "base/text.h"
#include "graph/fit.h"
#include "graph/keyed.h"
#include "graph/marks.h"
#include "match/objects.h"
#include "match/optimizer_results.h"

namespace torchcairn {
namespace {

constexpr std::string_view kOrderedDictType = "collections.OrderedDict";

bool is_list_value(const Vertex& vertex) {
  return vertex.kind == VertexKind::kValue && vertex.value.kind() == Value::Kind::kList;
}

bool has_no_items(const Graph& graph, const Vertex& vertex) {
  return std::ranges::all_of(
      vertex.children, [&](const Edge& edge) { return graph.vertices[edge.child].is_annex(); });
}

// Whether a live value or plain container may become what was saved.
bool can_become(const Vertex& live, const Vertex& saved) {
  if (live.is_receiver() || (live.kind == VertexKind::kValue && live.value.is_none())) return true;
  if (live.kind == VertexKind::kTensor) return true;  // A fixed one, which has a better reason.
  if (saved.kind == VertexKind::kValue) return true;
  if (live.is_mapping() || live.value.is_dict()) return saved.is_mapping();
  return (live.is_sequence() || is_list_value(live)) &&
         (saved.is_sequence() || saved.type_name == kNumbersType);
}

// Walks the live graph, and decides in which way each entry takes what was saved.
class Matcher {
 public:
  Matcher(Matching& matching, const OptimizerParameters& parameters)
      : matching_(matching), parameters_(parameters) {}

  void run();

 private:
  void leave_alone_what_cannot_be_had();
  // Both say whether the entry's children are taken care of.
  bool visit(EntryId id);
  bool visit_inside_receiver(EntryId id);
  bool is_matched_as_optimizer(EntryId id, EntryId saved) const;
  bool is_plain(VertexId id, size_t depth = 0);
  bool is_arranged_otherwise(const Vertex& live, const Vertex& saved) const;
  bool is_replaced_whole(EntryId id, EntryId saved);
  void match_tensor(EntryId id, EntryId saved);
  void finish_tensor(EntryId id);
  void finish_optimizer(EntryId id, EntryId saved);
  void finish_whole(EntryId id, EntryId saved);
  bool conflicts_with_other_key(EntryId id, EntryId saved);

  Matching& matching_;
  const OptimizerParameters& parameters_;
  const MatchOptions& options_ = matching_.options;
  LiveView& live_ = matching_.live;
  SavedView& saved_ = matching_.saved;
  Ledger& ledger_ = matching_.ledger;
  Results& results_ = matching_.results;

  using Pairs = std::vector<std::pair<EntryId, EntryId>>;  // Live, and saved or kNoId.
  std::vector<EntryId> tensors_;
  Pairs optimizers_;
  Pairs wholes_;
  Pairs open_records_;
  std::vector<EntryId> missing_;
  std::unordered_map<VertexId, VertexId> whole_sources_;  // The saved vertex for a live one.
  std::unordered_map<VertexId, bool> plain_;
};

void Matcher::run() {
  leave_alone_what_cannot_be_had();
  std::vector<bool> covered(live_.entries().size());
  for (EntryId id = 0; id < covered.size(); ++id) {
    const bool is_inside = id > 0 && covered[live_.entry(id).parent] && !live_.is_independent(id);
    covered[id] = is_inside ? visit_inside_receiver(id) : visit(id);
  }
  // Ordinary tensors first: they have no other way to be restored than in place.
  for (const EntryId id : tensors_) finish_tensor(id);
  // An optimizer may find that other objects cannot be restored.
  for (const auto& [id, saved] : optimizers_) finish_optimizer(id, saved);
  for (const auto& [id, saved] : wholes_) finish_whole(id, saved);
  for (const auto& [id, saved] : open_records_) match_extras(matching_, id, saved);
  for (const EntryId id : missing_) {
    // Something shared needs only one of its keys to be saved.
    if (!results_.is_delivered(id)) ledger_.status().missing.push_back(live_.key(id));
  }
}

void Matcher::leave_alone_what_cannot_be_had() {
  for (const auto& [key, reason] : matching_.ranks.left_alone()) {
    live_.leave_alone(key);
    if (!reason.empty()) ledger_.mismatch(key, reason);
  }
  for (EntryId id = 0; id < saved_.entries().size(); ++id) {
    if (saved_.vertex(id).type_name != kRefusedType) continue;
    const bool is_wanted =
        saved_.selected(id) != Selected::kNo && live_.selected(saved_.name(id)) != Selected::kNo;
    live_.leave_alone(saved_.name(id));
    if (is_wanted) ledger_.mismatch(saved_.name(id), std::string(kLeftOutOfSave));
  }
}

bool Matcher::visit(EntryId id) {
  const Vertex& vertex = live_.vertex(id);
  if (live_.selected(id) == Selected::kNo) return true;
  if (!is_under(live_.key(id), options_.within)) return false;

  const EntryId saved = saved_.find(live_.key(id));
  if (saved == kNoId) {
    if (may_go_without(matching_, id)) return true;
    if (vertex.kind == VertexKind::kComposite && vertex.is_receiver() &&
        !vertex.traits.makes_objects) {
      missing_.push_back(id);
      return true;
    }
  } else if (std::optional<std::string> objection = misfit_of_object(matching_, id, saved)) {
    ledger_.reject(id, saved, std::move(*objection));
    return true;
  } else {
    warn_of_another_class(matching_, id, saved);
    if (vertex.is_annex()) check_attributes(matching_, id, saved);
  }
  if (is_matched_as_optimizer(id, saved)) {
    optimizers_.emplace_back(id, saved);
  } else if (vertex.kind == VertexKind::kTensor && vertex.has_role(Role::kInPlace)) {
    match_tensor(id, saved);  // One with another role cannot be filled, only replaced.
  } else if (vertex.is_leaf() || vertex.is_receiver() || is_replaced_whole(id, saved)) {
    wholes_.emplace_back(id, saved);
  } else {
    if (vertex.traits.open && saved != kNoId) open_records_.emplace_back(id, saved);
    return false;
  }
  return true;
}

// Where no object was saved, the receiver gets what was.
bool Matcher::visit_inside_receiver(EntryId id) {
  if (!live_.vertex(id).traits.identity) return true;
  const EntryId saved = saved_.find(live_.key(id));
  if (saved == kNoId) return !live_.vertex(id).is_annex() || visit(id);
  // There was no object, as opposed to one whose state is None.
  if (const Vertex& was = saved_.vertex(saved); was.kind == VertexKind::kValue &&
                                                was.value.is_none() &&
                                                !was.type_name.starts_with(kStateOfType))
    return true;
  results_.keep_object(id, saved);
  return visit(id);
}

// One that loads its own state may know what to do with another form.
bool Matcher::is_matched_as_optimizer(EntryId id, EntryId saved) const {
  if (!parameters_.contains(live_.entry(id).vertex)) return false;
  return !live_.vertex(id).is_receiver() ||
         (saved != kNoId && saved_.child(saved, "state") != kNoId &&
          saved_.child(saved, "param_groups") != kNoId);
}

// Holds nothing that is restored in place.
bool Matcher::is_plain(VertexId id, size_t depth) {
  const Vertex& vertex = live_.graph().vertices[id];
  if (vertex.is_receiver() || vertex.traits.attachable || vertex.traits.identity ||
      depth > kMaxGraphDepth)
    return false;
  if (vertex.kind == VertexKind::kValue) return true;
  constexpr std::array kOfNames = {VertexKind::kDict, VertexKind::kRecord, VertexKind::kObject};
  if (!vertex.is_sequence() && std::ranges::count(kOfNames, vertex.kind) == 0) return false;
  if (const auto [known, is_new] = plain_.emplace(id, false); !is_new) return known->second;
  const bool plain = std::ranges::all_of(vertex.children, [&](const Edge& edge) {
    return vertex.has_as_extra(edge) || live_.graph().vertices[edge.child].is_annex() ||
           is_plain(edge.child, depth + 1);
  });
  return plain_[id] = plain;
}

// Whether matching by name would lose an order that matters, or which tensor an item belongs to.
bool Matcher::is_arranged_otherwise(const Vertex& live, const Vertex& saved) const {
  if (is_keyed(live) && is_keyed(saved)) {
    return std::ranges::any_of(saved.value.items(), [&](const auto& item) {
      return item.second.type() == kTensorKey && saved_.renames().apply(item.first) != item.first;
    });
  }
  return live.type_name == kOrderedDictType && saved.type_name == kOrderedDictType &&
         !std::ranges::equal(live.children, saved.children, {}, &Edge::name, &Edge::name) &&
         live.children.size() == saved.children.size() &&
         std::ranges::all_of(live.children, [&](const Edge& edge) {
           return live_.graph().vertices[edge.child].tensor == kNoId &&
                  saved.child(edge.name) != kNoId;
         });
}

// Plain containers are matched item by item where that can work, so that references into them
// stay good. A history that has grown, or a tuple, is replaced instead.
bool Matcher::is_replaced_whole(EntryId id, EntryId saved) {
  const Vertex& vertex = live_.vertex(id);
  if (saved == kNoId || vertex.has_role(Role::kFixed) || (id == 0 && vertex.is_mapping()))
    return false;
  const bool is_empty = has_no_items(live_.graph(), vertex);
  if (saved_.selected(saved) != Selected::kWholly && !is_empty) return false;
  const Vertex& other = saved_.vertex(saved);
  if (!can_become(vertex, other)) return false;
  const bool is_rearranged = is_arranged_otherwise(vertex, other);
  if (!is_plain(live_.entry(id).vertex)) return is_rearranged && is_keyed(vertex);
  if (is_empty && has_no_items(saved_.graph(), other) && !other.is_leaf()) return false;
  return is_rearranged || is_empty || vertex.has_role(Role::kImmutable) || other.is_leaf() ||
         (vertex.is_sequence() && vertex.children.size() != other.children.size());
}

void Matcher::match_tensor(EntryId id, EntryId saved) {
  const std::string& key = live_.key(id);
  const TensorId live = live_.vertex(id).tensor;
  if (saved == kNoId ||
      (!saved_.vertex(saved).is_leaf() && saved_.vertex(saved).children.empty())) {
    tensors_.push_back(id);
    return;
  }
  ledger_.mark_all_used(saved);
  const TensorId source = saved_.vertex(saved).tensor;
  if (source == kNoId) {
    ledger_.mismatch(key,
                     formatted("saved {}, live {}", saved_.describe(saved), live_.describe(id)));
    return;
  }
  const TensorSpec& spec = saved_.graph().tensors[source];
  const bool casts = options_.cast || (options_.casts_floats && is_floating(spec.dtype) &&
                                       is_floating(live_.graph().tensors[live].dtype));
  if (std::optional<std::string> reason = misfit(spec, live_.graph().tensors[live], casts)) {
    ledger_.mismatch(key, std::move(*reason));
    return;
  }
  if (options_.clashes.contains(live)) {
    ledger_.mismatch(key, std::string(kMemoryConflict));
    return;
  }
  tensors_.push_back(id);
  match_tensor_attributes(matching_, id, saved);
  matching_.reads.offer(live, saved);
}

void Matcher::finish_tensor(EntryId id) {
  const std::string& key = live_.key(id);
  const TensorId live = live_.vertex(id).tensor;
  const TensorSpec& spec = live_.graph().tensors[live];
  const EntryId source = matching_.reads.source_of(live);
  Status& status = ledger_.status();
  if (source == kNoId && live_.vertex(id).type_name == kTransient) {
    ledger_.mismatch(key, std::string(kStaysOnMeta));
  } else if (source == kNoId) {
    status.missing.push_back(key);
    if (!spec.traits.unshaped) status.shapes[key] = spec.shape;
  } else if (matching_.reads.is_disputed(live)) {
    ledger_.mismatch(key, std::string(kTieConflict));
  } else {
    const TensorId read = matching_.reads.fill(live);
    if (spec.traits.unallocated) results_.deliver(id, results_.graph().add_tensor_vertex(read));
    if (spec.dtype != saved_.graph().tensors[saved_.vertex(source).tensor].dtype)
      status.cast.push_back(key);
    status.restored.push_back(key);
  }
}

void Matcher::finish_optimizer(EntryId id, EntryId saved) {
  if (results_.is_delivered(id) || live_.is_left_alone(live_.key(id))) return;
  if (saved == kNoId) {
    missing_.push_back(id);
  } else {
    match_optimizer(matching_, id, saved, parameters_.at(live_.entry(id).vertex), wholes_);
  }
}

void Matcher::finish_whole(EntryId id, EntryId saved) {
  const Vertex& vertex = live_.vertex(id);
  if (live_.is_left_alone(live_.key(id))) return;
  const bool is_fixed = vertex.has_role(Role::kFixed);
  if (saved != kNoId) {
    const Vertex& was = saved_.vertex(saved);
    if (!can_become(vertex, was)) {
      ledger_.reject(id, saved,
                     formatted("saved {}, live {}. Wrap it in Value to take whatever was saved",
                               saved_.describe(saved), live_.describe(id)));
      return;
    }
    if (is_fixed && was.kind == VertexKind::kValue && was.value == vertex.value) {
      ledger_.mark_all_used(saved);
      ledger_.status().restored.push_back(live_.key(id));
      return;
    }
    if (is_fixed) {
      ledger_.reject(
          id, saved,
          formatted(
              "saved {}, but {}", saved_.describe(saved),
              spelt("it sits in a tuple or a temporary, where nothing can be assigned. Put it "
                    "in a dict or list, or wrap it in Value",
                    "it is a constant. Pass a pointer to a variable, as in &epoch")));
      return;
    }
    if (!results_.spares_unselected(id, was)) {
      ledger_.mark_all_used(saved);
      return;
    }
    if (conflicts_with_other_key(id, saved)) {
      ledger_.reject(id, saved,
                     "it is the same live object as another key's, but their saved values differ");
      return;
    }
  }
  if (const VertexId result = is_fixed ? kNoId : results_.extract_for(id, saved); result != kNoId) {
    results_.keep_unselected(id, result);
    results_.deliver(id, result);
  } else if (!vertex.is_save_counter() &&
             (vertex.kind != VertexKind::kModule || !vertex.children.empty())) {
    missing_.push_back(id);
  }
}

bool Matcher::conflicts_with_other_key(EntryId id, EntryId saved) {
  const VertexId source = saved_.entries()[saved].vertex;
  const VertexId first = whole_sources_.emplace(live_.entry(id).vertex, source).first->second;
  return first != source &&
         !(saved_.vertex(saved).is_leaf() && same_leaf(saved_.graph(), first, source));
}

}  // namespace

Match match(const Graph& saved, const Graph& live, const OptimizerParameters& parameters,
            const MatchOptions& options) {
  Matching matching(saved, live, options);
  Matcher(matching, parameters).run();
  matching.ledger.finish();
  matching.results.finish(parameters);
  matching.match.idle_exclusions = matching.ledger.idle_exclusions();
  return std::move(matching.match);
}

}  // namespace torchcairn
