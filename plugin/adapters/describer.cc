#include "adapters/describer.h"

#include "base/limits.h"
#include "base/text.h"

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

}  // namespace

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

std::string too_many_nodes() {
  return formatted("a state may have {} containers, tensors and values. Keep bulk data in tensors",
                   kMaxNodes);
}

NodeId Describer::visit(const State& state, const std::string& key) {
  if (graph().nodes.size() > kMaxNodes) with_key(UnsupportedError(too_many_nodes()), key);
  // Wrappers are visited too, though they add no level. The exact limit is checked with the keys.
  if (depth_ > 4 * kMaxGraphDepth) {
    throw UnsupportedError(formatted("the state nests more than {} levels deep at {}. Flatten it",
                                     kMaxGraphDepth, quote(key.substr(0, 100))));
  }
  ++depth_;
  const NodeId id = add_contents(state, key);
  --depth_;
  return id;
}

NodeId Describer::add_contents(const State& state, const std::string& key) {
  const State::Contents& contents = state.contents();
  if (contents.describe) return contents.describe(*this, key);
  if (contents.node.kind == NodeKind::kTensor) {
    const NodeId id = add_tensor(contents.tensor, key);
    graph().nodes[id].type_name = contents.node.type_name;
    return id;
  }
  const NodeId id = graph().add(contents.node);
  graph().nodes[id].traits.fixed = true;
  const bool adds_to_keys = contents.node.kind != NodeKind::kPerRank;
  for (size_t i = 0; i < contents.children.size(); ++i) {
    const NodeId child = visit(contents.children[i],
                               adds_to_keys ? join_keys(key, contents.node.children[i].name) : key);
    graph().nodes[id].children[i].child = child;
  }
  return id;
}

NodeId Describer::add_tensor(const at::Tensor& tensor, const std::string& key, TensorTraits traits,
                             std::shared_ptr<const Sharding> sharding) {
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
    const NodeId node = graph().add_tensor_node(id);
    if (!is_restoring() || !tensor.is_meta()) return node;
    add_target(node, std::bind_front(give_memory, tensor));
    do_last([this, tensor, key] {
      if (module_entries_.contains(tensor.unsafeGetTensorImpl())) return;
      with_key(UnsupportedError(
                   "it is on the meta device, and in no module. Allocate it before restoring"),
               key);
    });
    return node;
  } catch (const CheckpointError& error) {
    with_key(error, key);
  }
}

NodeId Describer::add_module(std::string type_name) {
  return graph().add(
      {.kind = NodeKind::kModule, .value = Value::dict({}), .type_name = std::move(type_name)});
}

void Describer::add_module_entry(NodeId module, const std::string& key, const std::string& name,
                                 const at::Tensor& tensor, bool is_parameter) {
  if (!tensor.defined()) return;
  if (tensor.is_meta()) module_entries_.insert(tensor.unsafeGetTensorImpl());
  const TensorTraits traits{.buffer = !is_parameter,
                            .parameter = is_parameter,
                            .steady = is_parameter,
                            .frozen = is_parameter && !tensor.requires_grad()};
  graph().link(module, name, add_tensor(tensor, join_keys(key, name), traits));
}

NodeId Describer::add_receiver(const State& current, const std::string& key, Accept accept,
                               NodeTraits traits) {
  const NodeId id = visit(current, key);
  NodeId own = id;  // Matching sees only what is inside per-rank state.
  while (graph().nodes[own].kind == NodeKind::kPerRank) own = graph().nodes[own].children[0].child;
  traits.receiver = true;
  graph().nodes[own].traits = traits;
  result_.targets.insert_or_assign(own, std::move(accept));
  return id;
}

State::Items Describer::carry(const State::Items& items, const std::string& key) {
  if (is_restoring()) return {};
  for (const auto& [name, item] : items) carried_.emplace_back(join_keys(key, name));
  return items;
}

void Describer::list_carried() {
  if (carried_.empty() || !graph().nodes[kRoot].is_mapping()) return;
  const NodeId annex = graph().add({.kind = NodeKind::kDict, .type_name = std::string(kAnnexType)});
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

NodeId Describer::visit_sharded(const State& state, const std::string& key,
                                const std::map<std::string, Shard>& shards) {
  for (const auto& [name, shard] : shards) unmet_shards_[join_keys(key, name)] = &shard;
  const NodeId id = visit(state, key);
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

State Rebuilder::build(NodeId id, size_t depth) {
  if (const auto known = built_.find(id); known != built_.end()) return known->second;
  if (depth > kMaxGraphDepth) {
    throw UnsupportedError(
        "the saved state contains itself, which a State cannot. Use select to leave that part out");
  }
  State::Contents contents{.node = graph_.nodes[id]};
  if (live_ != nullptr && contents.node.type_name == kKeptType)
    return live_->build(contents.node.value.as_int());
  if (contents.node.kind == NodeKind::kTensor) contents.tensor = tensor_at_(contents.node.tensor);
  for (const Edge& edge : contents.node.children)
    contents.children.push_back(build(edge.child, depth + 1));
  return built_[id] = State::of(std::move(contents));
}

}  // namespace torchcairn
