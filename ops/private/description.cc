#include "private/description.h"

#include "adapters/script.h"
#include "adapters/script_values.h"
#include "base/text.h"
#include "graph/marks.h"
#include "private/task.h"
#include "private/wire.h"

namespace torchcairn::ops {
namespace {

template <typename Traits, size_t kCount>
Traits to_traits(int64_t bits, const std::array<TraitBit<Traits>, kCount>& known) {
  Traits traits;
  for (size_t bit = 0; bit < kCount; ++bit)
    traits.*known[bit].member = (static_cast<uint64_t>(bits) >> bit & 1U) != 0;
  return traits;
}

int64_t complement(int64_t number) { return -number - 1; }

Edge to_edge(const Value& name, NodeId child) {
  const bool is_integer = name.kind() == Value::Kind::kInt;
  return {is_integer ? std::to_string(name.as_int()) : name.as_string(), child, is_integer};
}

Value edge_name_of(const Edge& edge) {
  const Maybe<int64_t> index = edge.is_integer ? parse_int(edge.name) : std::nullopt;
  return index ? Value(*index) : Value(edge.name);
}

void raise_refusals(const Graph& graph, const std::map<NodeId, std::exception_ptr>& of_tensors,
                    const Strings& exclude) {
  const Selection wanted({}, exclude);
  for (const KeyEntry& entry : walk_keys(graph, {.choose_rank = own_rank})) {
    const Node& node = graph.nodes[entry.node];
    if (node.type_name != kRefusedType || wanted.of(entry.key) == Selected::kNo) continue;
    if (!node.value.is_none()) {
      // Only now do slots have the keys of their parameters.
      std::string error = node.value.as_string();
      if (error.find(key_text(entry.key)) == std::string::npos)
        error += formatted(". Its key is {}", quote(entry.key));
      std::rethrow_exception(to_exception(error));
    }
    if (!of_tensors.contains(entry.node)) continue;
    try {
      std::rethrow_exception(of_tensors.at(entry.node));
    } catch (const CheckpointError& error) {
      with_key(error, entry.key);
    }
  }
}

}  // namespace

int64_t StateDescription::add_layout(const Strings& names, const Ints& sizes, const Ints& ranks,
                                     const std::vector<Ints>& placements,
                                     const Maybe<Ints>& coordinate, bool is_literal) {
  std::vector<Placement> placed;
  for (const Ints& numbers : placements) {
    placed.push_back(numbers.empty() ? Placement::replicate()
                                     : Placement::strided_shard(numbers.at(0), numbers.at(1)));
  }
  partitions_.emplace_back([layout = Layout(Mesh(names, sizes, ranks), placed), coordinate,
                            is_literal](const Shape& whole, const at::Tensor&) {
    return Sharding::of(layout, whole, coordinate, is_literal);
  });
  return std::ssize(partitions_) - 1;
}

int64_t StateDescription::add_boxes(const std::vector<Ints>& origins,
                                    const std::vector<Ints>& shapes) {
  std::vector<Box> boxes;
  for (size_t i = 0; i < origins.size(); ++i) boxes.push_back({origins[i], shapes.at(i)});
  partitions_.emplace_back([boxes](const Shape& whole, const at::Tensor& local) {
    return Sharding::of(boxes, whole, local.sizes().vec());
  });
  return std::ssize(partitions_) - 1;
}

int64_t StateDescription::add_parts(const std::vector<Ints>& origins,
                                    const std::vector<at::Tensor>& parts) {
  auto& own = parts_[std::ssize(partitions_)];
  for (size_t i = 0; i < origins.size(); ++i) own.emplace_back(origins[i], parts.at(i));
  partitions_.emplace_back();
  return std::ssize(partitions_) - 1;
}

void StateDescription::set_tensors(std::vector<at::Tensor> tensors, Ints traits, const Ints& shards,
                                   const Ints& wholes, std::vector<Ints> shapes,
                                   const Ints& partitions) {
  tensors_ = std::move(tensors);
  traits_ = std::move(traits);
  for (size_t i = 0; i < shapes.size(); ++i)
    shards_.push_back({std::move(shapes[i]), partitions.at(i)});
  shard_of_.assign(tensors_.size(), -1);
  for (size_t i = 0; i < shards.size(); ++i) shard_of_.at(shards[i]) = wholes.at(i);
}

void StateDescription::set_owners(const std::vector<at::Tensor>& owners, const Ints& positions) {
  for (size_t i = 0; i < owners.size(); ++i) owners_.emplace(positions.at(i), owners[i]);
}

TensorId StateDescription::add_tensor(int64_t position, TensorAdder& adder) {
  const at::Tensor& tensor = tensors_.at(position);
  const TensorTraits traits = to_traits(traits_.at(position), kTensorTraits);
  const auto add_shard = [&](Shard& shard) {
    if (const auto parts = parts_.find(shard.partition); parts != parts_.end())
      return adder.add_parts(tensor, shard.whole, parts->second, traits);
    auto& sharding = shard.by_local_shape[tensor.sizes().vec()];
    if (!sharding)
      sharding = std::make_shared<Sharding>(partitions_.at(shard.partition)(shard.whole, tensor));
    return adder.add(tensor, traits, sharding);
  };
  const int64_t shard = shard_of_.at(position);
  const TensorId id = shard < 0 ? adder.add(tensor, traits) : add_shard(shards_.at(shard));
  if (id == state_->positions.size()) state_->positions.push_back(position);
  for (auto [owner, end] = owners_.equal_range(position); owner != end; ++owner)
    adder.watch(id, owner->second);
  return id;
}

void StateDescription::add_file(std::string name, std::string pickle, const Strings& names,
                                std::vector<at::Tensor> tensors) {
  LibraryFile& file = state_->live.files.emplace_back(std::move(name), std::move(pickle));
  for (const std::string& own : names) file.tensors.emplace_back(own, kNoId);
  std::ranges::move(tensors, std::back_inserter(tensors_of_files_));
}

void StateDescription::add_tensors_of_files(TensorAdder& adder) {
  Graph& graph = state_->live.graph;
  NodeId annex = kNoId;
  size_t next = 0;
  for (LibraryFile& file : state_->live.files) {
    for (auto& [name, id] : file.tensors) {
      const size_t known = graph.tensors.size();
      // So that a tensor which the state has stays as steady as it is.
      id = adder.add(tensors_of_files_.at(next++), {.steady = true});
      if (id < known) continue;
      graph.tensors[id].traits.steady = false;
      if (annex == kNoId) {
        annex = graph.add({.kind = NodeKind::kDict, .type_name = std::string(kAnnexType)});
        graph.link(kRoot, "_files", annex);
      }
      graph.link(annex, join_keys(file.name, name), graph.add_tensor_node(id));
    }
  }
}

void StateDescription::set_rows(const Ints& forms, const Ints& traits,
                                const std::vector<Ints>& children, const std::string& labels,
                                const Maybe<Strings>& exclude) {
  const Value columns = from_wire(labels);
  const auto label = [&](size_t column, NodeId row) -> const Value& {
    return columns.as_list().at(column).as_list().at(row);
  };
  Graph& graph = state_->live.graph;
  graph.nodes.reserve(forms.size() + tensors_.size() * 3 / 2);
  graph.tensors.reserve(tensors_.size());
  state_->live.tensors.reserve(tensors_.size());
  graph.nodes.resize(forms.size());
  // Until the graph is whole and can give an error its key, a tensor's id is its position.
  std::vector<NodeId> tensor_nodes;
  for (NodeId id = 0; id < forms.size(); ++id) {
    Node node{.kind = static_cast<NodeKind>(forms[id]),
              .value = label(1, id),
              .type_name = label(0, id).as_string(),
              .traits = to_traits(traits.at(id), kNodeTraits)};
    if (node.kind == NodeKind::kTensor) {
      node.tensor = complement(children.at(id).at(0));
      tensor_nodes.push_back(id);
    }
    const Value::List& names = label(2, id).as_list();
    auto next = children.at(id).begin();
    const auto add_children = [&](Node& parent, const Value::List& own_names, const auto& add) {
      parent.children.reserve(own_names.size());
      for (const Value& name : own_names) parent.children.push_back(to_edge(name, add()));
    };
    const auto add_child = [&]() -> NodeId {
      if (next == children[id].end() || *next >= std::ssize(forms))
        throw InvalidArgumentError("an edge leads to no row");
      const int64_t child = *next++;
      return child >= 0 ? child
                        : tensor_nodes.emplace_back(graph.add_tensor_node(complement(child)));
    };
    if (node.type_name == kTableType) {
      node = {.kind = NodeKind::kDict};
      add_children(node, names, [&] {
        Node inner{.kind = NodeKind::kDict, .traits = {.fixed = true}};
        add_children(inner, label(1, id).as_list(), add_child);
        return graph.add(std::move(inner));
      });
    } else {
      add_children(node, names, add_child);
    }
    graph.nodes[id] = std::move(node);
  }

  TensorAdder adder(state_->live, will_copy_);
  std::vector<TensorId> ids(tensors_.size(), kNoId);
  for (const NodeId id : tensor_nodes) {
    TensorId& tensor = graph.nodes[id].tensor;
    try {
      if (ids.at(tensor) == kNoId) ids[tensor] = add_tensor(tensor, adder);
      tensor = ids[tensor];
    } catch (const CheckpointError&) {
      graph.nodes[id] = {.type_name = std::string(kRefusedType)};
      refusals_[id] = std::current_exception();
    }
  }
  add_tensors_of_files(adder);
  const bool has_refusals = std::ranges::count(graph.nodes, kRefusedType, &Node::type_name) > 0;
  state_->live.finish();
  if (exclude && has_refusals && !keeps_refusals_) raise_refusals(graph, refusals_, *exclude);
}

void StateDescription::set_doubles(int64_t row, const at::Tensor& doubles) {
  const std::string_view bytes(static_cast<const char*>(doubles.const_data_ptr()),
                               doubles.nbytes());
  state_->live.graph.nodes.at(row).value = Value(bytes).with_type(std::string(kPackedDoublesType));
}

void StateDescription::exclude(const KeyChoice& keys, bool cuts) {
  Graph& graph = state_->live.graph;
  Strings found = keys.resolved(graph).exclude;
  if (!keeps_refusals_) raise_refusals(graph, refusals_, found);
  if (cuts) state_->live.excluded = std::move(found);
}

void StateDescription::fail(const std::string& error) { state_->failure = to_exception(error); }

void StateDescription::release() {
  state_ = std::make_shared<DescribedState>();
  tensors_.clear();
  tensors_of_files_.clear();
  parts_.clear();
  owners_.clear();
}

LiveState& DescribedState::get() {
  if (failure) std::rethrow_exception(failure);
  if (live.graph.nodes.empty()) throw InvalidArgumentError("no state has been described");
  return live;
}

std::exception_ptr to_exception(const std::string& error) {
  try {
    rethrow_typed(std::runtime_error(error));
    throw CheckpointError(error);
  } catch (const CheckpointError&) {
    return std::current_exception();
  }
}

c10::IValue to_columns(const Graph& graph, const std::vector<NodeId>& wanted) {
  Ints references;
  int64_t row_count = 0;
  for (const Node& node : graph.nodes) {
    const bool is_plain_tensor = node.kind == NodeKind::kTensor && node.type_name.empty();
    references.push_back(is_plain_tensor ? complement(node.tensor) : row_count++);
  }
  Ints forms;
  std::vector<Ints> children;
  Value::List type_names;
  Value::List values;
  Value::List names;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (references[id] < 0) continue;
    const Node& node = graph.nodes[id];
    Value::List own_names;
    Ints& own_children = children.emplace_back();
    if (node.kind == NodeKind::kTensor) own_children.push_back(complement(node.tensor));
    for (const Edge& edge : node.children) {
      own_names.push_back(edge_name_of(edge));
      own_children.push_back(references.at(edge.child));
    }
    forms.push_back(static_cast<int64_t>(node.kind));
    type_names.emplace_back(node.type_name);
    values.push_back(node.value);
    names.push_back(Value::list(std::move(own_names)));
  }
  Value::List labels;
  for (Value::List* column : {&type_names, &values, &names})
    labels.push_back(Value::list(std::move(*column)));
  Ints found;
  for (const NodeId id : wanted) found.push_back(references.at(id));
  return std::tuple(std::move(forms), std::move(children), to_wire(Value::list(std::move(labels))),
                    std::move(found));
}

void define_description(torch::Library& library) {
  library.class_<StateDescription>("_Description")
      .def(torch::init<>())
      .def("add_layout", &StateDescription::add_layout)
      .def("add_boxes", &StateDescription::add_boxes)
      .def("add_parts", &StateDescription::add_parts)
      .def("set_tensors", &StateDescription::set_tensors)
      .def("set_owners", &StateDescription::set_owners)
      .def("add_file", &StateDescription::add_file)
      .def("set_rows", &StateDescription::set_rows)
      .def("set_doubles", &StateDescription::set_doubles)
      .def("exclude",
           [](const Pointer<StateDescription>& self, const Pointer<KeyArguments>& keys, bool cuts) {
             return task([=] { self->exclude(KeyArguments::choice_of(keys), cuts); });
           })
      .def("only_look", &StateDescription::only_look)
      .def("keep_refusals", &StateDescription::keep_refusals)
      .def("fail", &StateDescription::fail)
      .def("release", &StateDescription::release)
      .def_static("script_extras",
                  [](const c10::IValue& module, const std::string& key, bool is_restoring) {
                    ScriptExtras extras = script_extras(module.toObject(), key, is_restoring);
                    return std::tuple(c10::IValue(extras.annexes), std::move(extras.buffers));
                  })
      .def_static("restore_script_annex",
                  [](const c10::IValue& module, const std::string& name, const c10::IValue& saved) {
                    restore_script_annex(module.toObject(), name, state_from_tuples(saved));
                  });
}

}  // namespace torchcairn::ops
