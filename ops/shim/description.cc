#include "shim/description.h"

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn::shim {
namespace {

Shape to_shape(const Value& numbers) {
  Shape shape;
  for (const Value& number : numbers.as_list()) shape.push_back(number.as_int());
  return shape;
}

bool has_bit(int64_t bits, unsigned position) {
  return (static_cast<uint64_t>(bits) >> position & 1U) != 0;
}

NodeTraits node_traits(int64_t bits) {
  return {has_bit(bits, 0), has_bit(bits, 1), has_bit(bits, 2), has_bit(bits, 3),
          has_bit(bits, 4), has_bit(bits, 5), has_bit(bits, 6), has_bit(bits, 7)};
}

TensorTraits tensor_traits(int64_t bits) {
  return {.buffer = has_bit(bits, 0),
          .steady = has_bit(bits, 1),
          .frozen = has_bit(bits, 2),
          .unshaped = has_bit(bits, 3)};
}

struct PlacedLayout {
  Layout layout;
  std::optional<Shape> coordinate;
};

PlacedLayout to_layout(const Value& value) {
  std::vector<std::string> names;
  for (const Value& name : value["names"].as_list()) names.push_back(name.as_string());
  std::vector<Placement> placements;
  for (const Value& placement : value["placements"].as_list()) {
    const Shape numbers = to_shape(placement);
    placements.push_back(numbers.empty() ? Placement::replicate()
                                         : Placement::strided_shard(numbers.at(0), numbers.at(1)));
  }
  const Value& coordinate = value["coordinate"];
  return {{Mesh(names, to_shape(value["sizes"]), to_shape(value["ranks"])), placements},
          coordinate.is_none() ? std::nullopt : std::optional(to_shape(coordinate))};
}

class DescriptionReader {
 public:
  DescriptionReader(const Value& description, const std::vector<at::Tensor>& tensors)
      : description_(description),
        tensors_(tensors),
        traits_(description["traits"].as_list()),
        ids_(tensors.size(), kNoId),
        adder_(result_.state) {
    for (const Value& layout : description["layouts"].as_list())
      layouts_.push_back(to_layout(layout));
    for (const Value& row : description["shardings"].as_list())
      shardings_[row.as_list().at(0).as_int()] = &row.as_list();
  }

  Described run() && {
    Graph& graph = result_.state.graph;
    const Value::List& rows = description_["nodes"].as_list();
    graph.nodes.reserve(rows.size() + tensors_.size());
    graph.nodes.resize(rows.size());
    for (NodeId id = 0; id < rows.size(); ++id) read_row(id, rows[id].as_list(), rows.size());
    if (failure_) {
      const std::vector<KeyEntry> entries = walk_keys(graph, {.choose_rank = own_rank});
      const auto entry = std::ranges::find(entries, failed_node_, &KeyEntry::node);
      with_key(*failure_, entry == entries.end() ? "" : entry->key);
    }
    result_.state.finish();
    return std::move(result_);
  }

 private:
  void read_row(NodeId id, const Value::List& row, size_t row_count) {
    Node node{.kind = static_cast<NodeKind>(row.at(0).as_int()),
              .type_name = row.at(2).as_string(),
              .traits = node_traits(row.at(1).as_int())};
    if (node.kind == NodeKind::kTensor) {
      node.tensor = tensor_id(row.at(3).as_int(), id);
    } else {
      node.value = row.at(3);
    }
    Graph& graph = result_.state.graph;
    const Value::List& names = row.at(4).as_list();
    node.children.reserve(names.size());
    for (size_t i = 0; i < names.size(); ++i) {
      int64_t child = row.at(5).as_list().at(i).as_int();
      if (std::cmp_greater_equal(child, row_count))
        throw InvalidArgumentError("an edge leads to no row");
      if (child < 0)
        child =
            graph.add_tensor_node(tensor_id(-child - 1, static_cast<NodeId>(graph.nodes.size())));
      const bool is_integer = names[i].kind() == Value::Kind::kInt;
      node.children.push_back(
          {is_integer ? std::to_string(names[i].as_int()) : names[i].as_string(),
           static_cast<NodeId>(child), is_integer});
    }
    graph.nodes[id] = std::move(node);
  }

  // A failure waits until the graph is whole, when its key can be found.
  TensorId tensor_id(int64_t position, NodeId node) {
    TensorId& id = ids_.at(position);
    if (id != kNoId || failure_) return id;
    try {
      id = adder_.add(tensors_[position], tensor_traits(traits_.at(position).as_int()),
                      sharding_at(position));
      if (id == result_.positions.size()) result_.positions.push_back(position);
    } catch (const CheckpointError& error) {
      failure_ = error;
      failed_node_ = node;
    }
    return id;
  }

  // A row is [position, global shape, a layout's number or a list of [origin, shape]].
  std::shared_ptr<const Sharding> sharding_at(int64_t position) const {
    const auto found = shardings_.find(position);
    if (found == shardings_.end()) return nullptr;
    const Shape global = to_shape(found->second->at(1));
    const Value& how = found->second->at(2);
    if (how.kind() == Value::Kind::kInt) {
      const PlacedLayout& placed = layouts_.at(how.as_int());
      return std::make_shared<Sharding>(Sharding::of(placed.layout, global, placed.coordinate));
    }
    std::vector<Box> boxes;
    for (const Value& box : how.as_list())
      boxes.push_back({to_shape(box.as_list().at(0)), to_shape(box.as_list().at(1))});
    return std::make_shared<Sharding>(
        Sharding::of(boxes, global, tensors_[position].sizes().vec()));
  }

  const Value& description_;
  const std::vector<at::Tensor>& tensors_;
  const Value::List& traits_;
  std::vector<PlacedLayout> layouts_;
  std::unordered_map<int64_t, const Value::List*> shardings_;
  std::vector<TensorId> ids_;
  Described result_;
  TensorAdder adder_;
  std::optional<CheckpointError> failure_;
  NodeId failed_node_ = kNoId;
};

}  // namespace

Described from_description(const Value& description, const std::vector<at::Tensor>& tensors) {
  return DescriptionReader(description, tensors).run();
}

Value to_rows(const Graph& graph) {
  const auto is_bare_tensor = [](const Node& node) {
    return node.kind == NodeKind::kTensor && node.type_name.empty();
  };
  Value::List rows;
  for (const Node& node : graph.nodes) {
    if (is_bare_tensor(node)) {
      rows.emplace_back(node.tensor);
      continue;
    }
    Value::List names;
    Value::List children;
    for (const Edge& edge : node.children) {
      const std::optional<int64_t> index = edge.is_integer ? parse_int(edge.name) : std::nullopt;
      names.push_back(index ? Value(*index) : Value(edge.name));
      children.emplace_back(edge.child);
    }
    Value::List row = {static_cast<int>(node.kind), 0, node.type_name,
                       node.kind == NodeKind::kTensor ? Value(node.tensor) : node.value};
    row.push_back(Value::list(std::move(names)));
    row.push_back(Value::list(std::move(children)));
    rows.push_back(Value::list(std::move(row)));
  }
  return Value::list(std::move(rows));
}

}  // namespace torchcairn::shim
