#include "adapters/describer.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>

#include "adapters/numbers.h"
#include "adapters/sparse.h"
#include "base/limits.h"
#include "base/text.h"
#include "graph/marks.h"

namespace torchcairn {
namespace {

Sharding sharding_for(const Shard& shard, const at::Tensor& local) {
  if (!shard.layout) return Sharding::of(shard.boxes, shard.global_shape, local.sizes().vec());
  return Sharding::of(*shard.layout, shard.global_shape,
                      shard.layout->mesh().coordinate(shard.rank));
}

// A module's members and its optimizer share the tensor, so it has to stay the same object.
// set_data() refuses to leave the meta device.
Assignment give_memory(const at::Tensor& meta, const State& saved) {
  return [meta, filled = saved.tensor()] {
    meta.unsafeGetTensorImpl()->shallow_copy_from(filled.getIntrusivePtr());
  };
}

State now_of(const State::Contents& contents, const std::string& key) {
  try {
    return contents.now();
  } catch (const CheckpointError& error) {
    with_key(error, key);
  }
}

}  // namespace

State unsupported(std::string why) {
  return live_object([why = std::move(why)](Describer&, const std::string& key) -> VertexId {
    with_key(UnsupportedError(why), key);
  });
}

Description describe(const State& state, Purpose purpose) {
  Describer describer(purpose);
  describer.visit(state, "");
  // By index, as this work can add more.
  for (size_t i = 0; i < describer.last_.size(); ++i) std::exchange(describer.last_[i], {})();
  describer.list_carried();
  describer.settle_steadiness();
  describer.result_.live.finish();
  return std::move(describer.result_);
}

std::string too_many_vertices() {
  return formatted("a state may have {} containers, tensors and values. Keep bulk data in tensors",
                   kMaxVertices);
}

VertexId Describer::visit(const State& state, const std::string& key) {
  if (graph().vertices.size() > kMaxVertices) with_key(UnsupportedError(too_many_vertices()), key);
  // Wrappers are visited too, though they add no level. The exact limit is checked with the keys.
  if (depth_ > 4 * kMaxGraphDepth) {
    throw UnsupportedError(
        formatted("the state contains itself, or nests more than {} levels deep, at {}. Flatten it",
                  kMaxGraphDepth, quote(key.substr(0, 100))));
  }
  const State::Contents& contents = state.contents();
  // What state_dict() makes is meant to be its own.
  if (contents.is_stale && place_ != Place::kInCopy && contents.is_stale()) {
    with_key(InvalidArgumentError(
                 "nothing but the state holds it any more, as after an assignment to its variable. "
                 "Pass the variable with &, or with std::move() if the state is to own it"),
             key);
  }
  const bool is_outermost = contents.is_live() && outermost_live_.first == nullptr;
  if (is_outermost) outermost_live_ = {&contents, key.size()};
  ++depth_;
  if (contents.owner) owners_.push_back(contents.owner);
  const VertexId id =
      contents.shared_as != nullptr ? add_shared(contents, key) : add_contents(contents, key);
  if (contents.owner) owners_.pop_back();
  --depth_;
  if (is_outermost) outermost_live_ = {};
  return id;
}

VertexId Describer::visit_in(Place place, const State& state, const std::string& key) {
  const auto leave = c10::make_scope_exit([this, outer = place_] { place_ = outer; });
  if (place_ != Place::kInCopy) place_ = place;
  return visit(state, key);
}

// In a restore each pointer is a receiver of its own.
VertexId Describer::add_shared(const State::Contents& contents, const std::string& key) {
  if (is_restoring() || !unmet_shards_.empty()) return add_contents(contents, key);
  const std::pair object(contents.owner, std::type_index(*contents.shared_as));
  if (const auto known = shared_.find(object); known != shared_.end()) return known->second;
  return shared_[object] = add_contents(contents, key);
}

Vertex& Describer::matched_vertex(VertexId& id) {
  while (graph().vertices[id].kind == VertexKind::kPerRank)
    id = graph().vertices[id].children[0].child;
  return graph().vertices[id];
}

VertexId Describer::add_variable(const State::Contents& variable, const std::string& key) {
  using enum detail::VariableKind;
  const detail::VariableKind kind = variable.variable_kind;
  const bool is_copy = kind == kCopy || kind == kGenerator;
  const size_t objects = objects_in_variables_;
  const size_t loaders = loaders_;
  const VertexId id =
      visit_in(is_copy ? Place::kInCopy : Place::kInVariable, now_of(variable, key), key);
  VertexId own = id;
  const VertexTraits inner = matched_vertex(own).traits;
  const bool has_objects = objects_in_variables_ > objects;
  if (inner.identity || (kind == kPointer && has_objects)) return id;
  // One that holds objects is assigned after them, since that may move them.
  Role role = has_objects || loaders_ > loaders ? Role::kLoader : Role::kVariable;
  if (kind == kGenerator || inner.role == Role::kGenerator) role = Role::kGenerator;
  make_receiver(own, variable.accept,
                {.role = role, .resizable = inner.resizable, .makes_objects = true});
  return id;
}

VertexId Describer::add_object(const State::Contents& object, const std::string& key) {
  if (place_ != Place::kInVariable) return object.describe(*this, key);
  const auto leave = c10::make_scope_exit([this] { place_ = Place::kInVariable; });
  place_ = Place::kFree;
  const VertexId id = object.describe(*this, key);
  VertexId own = id;
  matched_vertex(own).traits.identity = true;
  ++objects_in_variables_;
  return id;
}

VertexId Describer::add_leaf_tensor(const State::Contents& contents, const std::string& key) {
  const VertexId id = add_tensor(contents.tensor, key, contents.tensor_traits);
  Vertex& vertex = graph().vertices[id];
  if (vertex.kind == VertexKind::kTensor) vertex.type_name = contents.vertex.type_name;
  vertex.traits.resizable = contents.vertex.traits.resizable;
  vertex.traits.identity = place_ == Place::kInVariable && !vertex.traits.resizable;
  return id;
}

// A value takes tens of times the memory of a number, and a tensor as much as a few values.
VertexId Describer::add_numbers(const State::Contents& list, const std::string& key) {
  constexpr int64_t kMostValues = 16 * detail::kLongList;
  const at::Tensor& numbers = list.tensor;
  if (numbers.numel() < detail::kLongList && numbers_as_values_ < kMostValues) {
    numbers_as_values_ += numbers.numel();
    return graph().add({.value = value_of_numbers(numbers), .traits = {.role = Role::kFixed}});
  }
  State::Contents held = list;
  if (list.tensor_traits.lent) {
    held.tensor = at::from_blob(
        numbers.data_ptr(), numbers.sizes(), [owners = owners_](void*) {}, numbers.options());
  }
  return add_leaf_tensor(held, key);
}

VertexId Describer::add_sparse(const at::Tensor& tensor, const std::string& key,
                               TensorTraits traits) {
  const VertexId id = graph().add(sparse_vertex(tensor));
  for (const auto& [name, part] : sparse_parts(tensor)) {
    graph().link(id, name,
                 part.is_tensor()
                     ? add_tensor(part.tensor(), join_keys(key, name), {.buffer = traits.buffer})
                     : graph().add_value(part.value()));
  }
  make_receiver(id, std::bind_front(overwrite_sparse, tensor), {.role = Role::kVariable});
  return id;
}

VertexId Describer::add_contents(const State::Contents& contents, const std::string& key) {
  if (contents.is_object()) return add_object(contents, key);
  if (contents.describe) return contents.describe(*this, key);
  if (contents.accept) return add_variable(contents, key);
  if (contents.now) return visit(now_of(contents, key), key);
  if (contents.vertex.type_name == kNumbersType) return add_numbers(contents, key);
  if (contents.vertex.kind == VertexKind::kTensor || contents.tensor.defined())
    return add_leaf_tensor(contents, key);
  const VertexId id = graph().add(contents.vertex);
  graph().vertices[id].traits.role = Role::kFixed;
  const bool adds_to_keys = contents.vertex.kind != VertexKind::kPerRank;
  for (size_t i = 0; i < contents.children.size(); ++i) {
    const VertexId child =
        visit(contents.children[i],
              adds_to_keys ? join_keys(key, contents.vertex.children[i].name) : key);
    graph().vertices[id].children[i].child = child;
  }
  return id;
}

VertexId Describer::add_tensor(const at::Tensor& tensor, const std::string& key,
                               TensorTraits traits, std::shared_ptr<const Sharding> sharding) {
  if (is_sparse(tensor) && !sharding && !unmet_shards_.contains(key))
    return add_sparse(tensor, key, traits);
  try {
    if (const auto marked = unmet_shards_.extract(key); marked && tensor.defined()) {
      sharding = std::make_shared<Sharding>(sharding_for(*marked.mapped(), tensor));
    }
    const auto& first =
        shardings_.try_emplace(tensor.unsafeGetTensorImpl(), sharding).first->second;
    if (sharding && !first) {
      throw InvalidArgumentError(
          "it is a shard, but an earlier key holds it as a whole tensor. Mark that key too");
    }
    const TensorId id = adder_.add(tensor, traits, sharding ? sharding : first);
    if (tensor.requires_grad()) trained_.push_back(id);
    const VertexId vertex = graph().add_tensor_vertex(id);
    if (!is_restoring() || !tensor.is_meta()) return vertex;
    add_target(vertex, std::bind_front(give_memory, tensor));
    do_last([this, tensor, key] {
      if (module_entries_.contains(tensor.unsafeGetTensorImpl())) return;
      with_key(UnsupportedError(
                   "it is on the meta device, and in no module. Allocate it before restoring"),
               key);
    });
    return vertex;
  } catch (const CheckpointError& error) {
    with_key(error, key);
  }
}

VertexId Describer::add_module(std::string type_name, std::function<void()> evaluator) {
  if (evaluator) result_.evaluators.push_back(std::move(evaluator));
  return graph().add(
      {.kind = VertexKind::kModule, .value = Value::dict({}), .type_name = std::move(type_name)});
}

void Describer::add_module_entry(VertexId module, const std::string& key, const std::string& name,
                                 const at::Tensor& tensor, bool is_parameter) {
  if (!tensor.defined()) return;
  module_entries_.try_emplace(tensor.unsafeGetTensorImpl(), join_keys(key, name));
  const TensorTraits traits{.buffer = !is_parameter,
                            .parameter = is_parameter,
                            .steady = is_parameter,
                            .frozen = is_parameter && !tensor.requires_grad()};
  graph().link(module, name, add_tensor(tensor, join_keys(key, name), traits));
}

void Describer::list_keys_in_modules(VertexId list, std::vector<at::Tensor> parameters) {
  do_last([this, list, parameters = std::move(parameters)] {
    Value::List keys;
    for (const at::Tensor& parameter : parameters) {
      const auto found = module_entries_.find(parameter.unsafeGetTensorImpl());
      keys.push_back(found == module_entries_.end() ? Value() : Value(found->second));
    }
    graph().vertices[list].value = Value::list(std::move(keys));
  });
}

VertexId Describer::add_receiver(const State& current, const std::string& key, Accept accept,
                                 VertexTraits traits) {
  const VertexId id = visit_in(Place::kInCopy, current, key);
  make_receiver(id, std::move(accept), traits);
  return id;
}

void Describer::make_receiver(VertexId id, Accept accept, VertexTraits traits) {
  loaders_ += size_t{traits.role == Role::kLoader};
  matched_vertex(id).traits = traits;
  if (is_restoring()) result_.targets.insert_or_assign(id, std::move(accept));
}

// The States within the outermost may be made anew for each visit.
std::shared_ptr<State::Items> Describer::carrier_at(const std::string& key) {
  auto& all = outermost_live_.first->carried;
  const std::string own_key(relative_key(key, key.substr(0, outermost_live_.second)));
  if (!is_restoring() && (!all || !all->contains(own_key))) return std::make_shared<State::Items>();
  if (!all) all = std::make_shared<std::map<std::string, State::Items>>();
  return {all, &(*all)[own_key]};
}

State::Items Describer::carry(const State::Items& items, const std::string& key) {
  if (is_restoring()) return {};
  for (const auto& [name, item] : items) carried_.emplace_back(join_keys(key, name));
  return items;
}

void Describer::list_carried() {
  if (carried_.empty() || !graph().vertices[kRoot].is_mapping()) return;
  const VertexId annex =
      graph().add({.kind = VertexKind::kDict, .type_name = std::string(kAnnexType)});
  graph().link(annex, "keys", graph().add_value(Value::list(std::move(carried_))));
  graph().link(kRoot, "_carried", annex);
}

void Describer::note_stepped(const at::Tensor& parameter, bool is_noticed) {
  stepped_.try_emplace(parameter.unsafeGetTensorImpl(), true).first->second &= is_noticed;
}

// C++ optimizers may write through data(), which leaves a tensor's version as it is.
void Describer::settle_steadiness() {
  for (const TensorId id : trained_) {
    const auto known =
        stepped_.find(tensor_of(*result_.live.tensors[id].array).unsafeGetTensorImpl());
    graph().tensors[id].traits.steady &= known != stepped_.end() && known->second;
  }
}

void Describer::expect_stateful(const Stateful& object, const std::string& key) {
  do_last([this, &object, key] {
    if (statefuls_.contains(&object)) return;
    with_key(UnsupportedError(
                 "it is a module that is Stateful too, and as a module it has only its parameters "
                 "and buffers. Add it to the state as a Stateful& as well"),
             key);
  });
}

VertexId Describer::visit_sharded(const State& state, const std::string& key,
                                  const std::map<std::string, Shard>& shards) {
  for (const auto& [name, shard] : shards) unmet_shards_[join_keys(key, name)] = &shard;
  const VertexId id = visit(state, key);
  for (const auto& [name, shard] : shards) {
    if (!unmet_shards_.contains(join_keys(key, name))) continue;
    throw InvalidArgumentError(
        formatted("{} has no tensor {} to take as a shard. Use its key within that state",
                  key_text(key), quote(name)));
  }
  return id;
}

std::shared_ptr<const Sharding> Describer::sharding_of(const at::Tensor& tensor) const {
  const auto found = shardings_.find(tensor.unsafeGetTensorImpl());
  return found == shardings_.end() ? nullptr : found->second;
}

State Rebuilder::build(VertexId id, size_t depth) {
  if (const auto known = built_.find(id); known != built_.end()) return known->second;
  if (depth > kMaxGraphDepth) {
    throw UnsupportedError(
        "the saved state contains itself, which a State cannot. Use select to leave that part out");
  }
  State::Contents contents{.vertex = graph_.vertices[id]};
  if (live_ != nullptr && contents.vertex.type_name == kKeptType) {
    contents = live_->build(contents.vertex.value.as_int()).contents();
    contents.is_kept = true;
    return State::of(std::move(contents));
  }
  if (contents.vertex.kind == VertexKind::kTensor)
    contents.tensor = tensor_at_(contents.vertex.tensor);
  for (const Edge& edge : contents.vertex.children)
    contents.children.push_back(build(edge.child, depth + 1));
  contents.vertex.traits = {};
  if (contents.vertex.type_name == kSparseType)
    contents.tensor = assemble_sparse(contents.vertex, contents.children);
  return built_[id] = State::of(std::move(contents));
}

}  // namespace torchcairn
