#include "save/outline.h"

#include "base/limits.h"
#include "format/codec.h"
#include "format/hash.h"

namespace torchcairn {
namespace {

// Whatever has a length is written with it, so that no two outlines give the same words.
class OutlineHasher {
 public:
  void add_numbers(auto... numbers) {
    if (words_.size() > 8 * kKiB) {
      const std::string so_far = finish();
      words_.clear();
      add_text(so_far);
    }
    (words_.push_back(static_cast<int64_t>(numbers)), ...);
  }
  void add_text(std::string_view text) {
    const size_t first = words_.size() + 1;
    words_.push_back(std::ssize(text));
    words_.resize(first + (text.size() + sizeof(int64_t) - 1) / sizeof(int64_t));
    std::ranges::copy(text, reinterpret_cast<char*>(words_.data() + first));
  }
  void add_shape(const Shape& shape) {
    add_numbers(shape.size());
    for (const int64_t size : shape) words_.push_back(size);
  }
  std::string finish() const {
    return hash_of({reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)});
  }

 private:
  std::vector<int64_t> words_;
};

void add_vertex(const Vertex& vertex, OutlineHasher& hasher) {
  const bool has_value = !is_plain_value(vertex) && vertex.value != Value();
  hasher.add_numbers(vertex.kind, vertex.tensor, vertex.has_role(Role::kGenerator),
                     vertex.traits.independent, has_value, vertex.children.size());
  hasher.add_text(vertex.type_name);
  if (has_value) hasher.add_text(encode(vertex.value));
  for (const Edge& edge : vertex.children) {
    hasher.add_numbers(edge.child, edge.is_integer);
    hasher.add_text(edge.name);
  }
}

void add_tensor(const TensorSpec& spec, const Sharding* sharding, OutlineHasher& hasher) {
  hasher.add_numbers(spec.dtype, spec.stored_dtype, spec.traits.buffer, spec.traits.steady,
                     spec.traits.too_large,
                     sharding == nullptr ? -1 : std::ssize(sharding->blocks));
  hasher.add_shape(spec.shape);
  hasher.add_text(spec.layout);
  hasher.add_text(spec.order);
  if (sharding == nullptr) return;
  for (const Block& block : sharding->blocks) {
    hasher.add_shape(block.box.origin);
    hasher.add_shape(block.box.shape);
  }
}

}  // namespace

bool is_plain_value(const Vertex& vertex) {
  return vertex.kind == VertexKind::kValue && vertex.type_name != kParameterListType;
}

Value::List plain_values_of(const LiveState& state) {
  if (state.sketch) return state.sketch->values;
  Value::List values;
  for (const Vertex& vertex : state.graph.vertices) {
    if (is_plain_value(vertex)) values.push_back(vertex.value);
  }
  return values;
}

std::string outline_of(const LiveState& state, const SaveRequest& request, int world_size) {
  const SaveOptions& options = request.options;
  OutlineHasher hasher;
  hasher.add_numbers(world_size, request.checks_exclusions, options.overlap,
                     options.inference.has_value(), options.store_as.size(),
                     options.safetensors.size(), options.exclude.size(), state.files.size(),
                     state.graph.vertices.size());
  hasher.add_text(state.sketch ? state.sketch->hash : "");
  for (const std::string& prefix : options.exclude) hasher.add_text(prefix);
  hasher.add_text(options.inference.value_or(""));
  for (const auto& [key, dtype] : options.store_as) {
    hasher.add_text(key);
    hasher.add_numbers(dtype);
  }
  for (const auto& [name, key] : options.safetensors) {
    hasher.add_text(name);
    hasher.add_text(key);
  }
  for (const LibraryFile& file : state.files) {
    hasher.add_text(file.name);
    hasher.add_numbers(file.pickle.empty(), file.tensors.size());
    for (const auto& [name, tensor] : file.tensors) {
      hasher.add_text(name);
      hasher.add_numbers(tensor);
    }
  }
  for (const Vertex& vertex : state.graph.vertices) add_vertex(vertex, hasher);
  for (TensorId id = 0; id < state.tensors.size(); ++id)
    add_tensor(state.graph.tensors[id], state.tensors[id].sharding.get(), hasher);
  return hasher.finish();
}

std::unique_ptr<KnownPlan> KnownPlans::take(const std::string& outline) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(plans_, outline, &KnownPlan::outline);
  if (found == plans_.end()) return nullptr;
  std::unique_ptr<KnownPlan> plan = std::move(*found);
  plans_.erase(found);
  return plan;
}

void KnownPlans::keep(std::unique_ptr<KnownPlan> plan) {
  constexpr size_t kPlansKept =
      2;  // A program may save its whole state and its best weights in turn.
  const std::scoped_lock lock(mutex_);
  if (plans_.size() == kPlansKept) plans_.erase(plans_.begin());
  plans_.push_back(std::move(plan));
}

// Returns [the plan's id, the values].
Value propose_repeat(const KnownPlan& plan, const OfferedState& state) {
  if (plan.orders.save_id.empty()) return {};
  Value::List parts = {plan.orders.save_id};
  parts.push_back(Value::list(plain_values_of(state.live)));
  return Value::list(std::move(parts));
}

void Repetition::add(KnownPlan& own, int rank, const Value& proposal) {
  is_possible_ = is_possible_ && own.whole && !proposal.is_none() &&
                 proposal.as_list().at(0) == Value(own.orders.save_id);
  if (!is_possible_ || !own.whole) return;
  const Value::List& values = proposal.as_list().at(1).as_list();
  RankContents& contents = own.whole->contents;
  for (const auto& [place, vertex] : contents.share_of(rank).values)
    contents.add_value(own.whole->manifest.graph, vertex, rank, values.at(place));
}

}  // namespace torchcairn
