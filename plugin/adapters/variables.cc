// Variables that a restore assigns to: plain ones, tensors, their containers and random engines.
#include <sstream>

#include "adapters/describer.h"

namespace torchcairn {
namespace {

at::Tensor tensor_in(const State& saved) {
  return !saved.is_tensor() && saved.value().is_none() ? at::Tensor() : saved.tensor();
}

}  // namespace

State State::tensor_or_none(const at::Tensor& tensor) {
  return tensor.defined() ? State(tensor) : Value();
}

State::State(at::Tensor* variable)
    : State(live_object([variable = checked(variable)](Describer& describer,
                                                       const std::string& key) {
        const auto accept = [variable](const State& saved) -> Assignment {
          return [variable, tensor = tensor_in(saved)] { *variable = tensor; };
        };
        return describer.add_receiver(tensor_or_none(*variable), key, accept, {.resizable = true});
      })) {}

State::State(std::vector<at::Tensor>* variable)
    : State(tensors_of(
          [variable = checked(variable)] {
            std::vector<State> items;
            for (const at::Tensor& tensor : *variable) items.push_back(tensor_or_none(tensor));
            return list(std::move(items));
          },
          [variable](const NamedTensors& tensors) {
            variable->clear();
            for (const auto& [position, tensor] : tensors) variable->push_back(tensor);
          })) {}

State State::tensors_of(std::function<State()> get, std::function<void(const NamedTensors&)> set) {
  return live_object([get = std::move(get), set = std::move(set)](Describer& describer,
                                                                  const std::string& key) {
    const State current = get();
    const bool is_list = current.contents().node.is_sequence();
    const auto accept = [set, is_list](const State& saved) -> Assignment {
      const Node& node = saved.contents().node;
      if (is_list == (node.is_mapping() || node.value.is_dict()))
        throw MismatchError(is_list ? "expected a list of tensors" : "expected a dict of tensors");
      NamedTensors tensors;
      for (const auto& [name, item] : saved.items()) tensors.emplace_back(name, tensor_in(item));
      return [set, tensors = std::move(tensors)] { set(tensors); };
    };
    const NodeId id = describer.add_receiver(current, key, accept);
    std::vector<Node>& nodes = describer.graph().nodes;
    for (const Edge& edge : nodes[id].children) nodes[edge.child].traits.resizable = true;
    return id;
  });
}

State State::variable_of(std::function<Value()> get, Assigner assigner) {
  const Accept accept = [assigner = std::move(assigner)](const State& saved) {
    return assigner(saved.value());
  };
  return live_object([get = std::move(get), accept](Describer& describer, const std::string& key) {
    try {
      const NodeId id = describer.graph().add_value(get());
      describer.add_target(id, accept);
      return id;
    } catch (const UnsupportedError& error) {
      with_key(error, key);
    }
  });
}

// An engine's text is the only form that the standard gives. A locale could group its digits.
State State::engine_of(std::function<void(std::ostream&)> write,
                       std::function<Assignment(std::istream&)> read) {
  const auto get = [write = std::move(write)] {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    write(text);
    return Value(text.str());
  };
  const auto accept = [read = std::move(read)](const State& saved) {
    std::istringstream text(saved.as<std::string>());
    text.imbue(std::locale::classic());
    Assignment assignment = read(text);
    if (std::string rest; text.fail() || text >> rest)
      throw MismatchError("it was saved from another kind of random engine");
    return assignment;
  };
  return live_object([get, accept](Describer& describer, const std::string& key) {
    return describer.add_receiver(get(), key, accept, {.generator = true});
  });
}

}  // namespace torchcairn
