#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

#include "adapters/describer.h"
#include "adapters/numbers.h"
#include "base/text.h"
#include "graph/keyed.h"
#include "graph/marks.h"

namespace torchcairn {
namespace {

[[noreturn]] void refuse(const State& state, std::string_view wanted) {
  throw MismatchError(formatted("expected {}, but found {}", wanted, found_in(state)));
}

std::optional<State> find(const State& state, std::string_view name) {
  const State::Contents& contents = state.contents();
  if (contents.children.empty()) {
    for (auto& [other, item] : state.items()) {
      if (other == name) return item;
    }
  }
  for (size_t i = 0; i < contents.children.size(); ++i) {
    if (contents.vertex.children[i].name == name) return contents.children[i];
  }
  return std::nullopt;
}

Assignment assign_generator(const at::Generator& generator, const State& saved) {
  return [generator, state = saved.tensor()] { set_generator_state(generator, state); };
}

// Under the names that Python's RNG gives them: those in use, or else those that are in `saved`.
std::map<std::string, at::Generator> default_generators(const State* saved) {
  at::Context& context = at::globalContext();
  std::map<std::string, at::Generator> generators = {{"torch", context.defaultGenerator(at::kCPU)}};
  const std::optional<c10::DeviceType> type = at::accelerator::getAccelerator();
  if (!type || at::accelerator::deviceCount() == 0) return generators;
  const c10::DeviceIndex current = at::accelerator::getDeviceIndex();
  for (c10::DeviceIndex index = 0; index < at::accelerator::deviceCount(); ++index) {
    const std::string name =
        index == current ? "accelerator" : formatted("accelerator:{}", int{index});
    if (saved != nullptr ? saved->contains(name)
                         : context.getAcceleratorHooksInterface(type).hasPrimaryContext(index))
      generators.emplace(name, context.defaultGenerator({*type, index}));
  }
  return generators;
}

VertexId describe_default_generators(Describer& describer, const std::string& key) {
  const auto others = describer.carrier_at(key);  // The generators that only Python has.
  State::Items states = describer.carry(*others, key);
  for (const auto& [name, generator] : default_generators(nullptr))
    states.emplace_back(name, generator_state(generator));
  const auto accept = [others](const State& saved) -> Assignment {
    saved["torch"].tensor();
    return [others, saved] {
      for (const auto& [name, generator] : default_generators(&saved))
        assign_generator(generator, saved[name])();
      *others = saved.items();
      std::erase_if(*others, [](const auto& item) {
        return item.first == "torch" || item.first.starts_with("accelerator");
      });
    };
  };
  return describer.add_receiver(State::dict(states), key, accept, {.role = Role::kGenerator});
}

void check_can_be_carried(const State& saved) {
  if (is_keyed(saved.contents().vertex))
    throw MismatchError("it has a dict whose keys are not plain, which cannot be carried");
  std::ranges::for_each(saved.contents().children, check_can_be_carried);
}

}  // namespace

at::Tensor generator_state(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_generator_state(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state.cpu());
}

std::string found_in(const State& state) {
  const State::Contents& contents = state.contents();
  if (contents.is_live()) return "a live object";
  if (detail::is_value(state))
    return "the value " + contents.vertex.value.to_string().substr(0, 60);
  return formatted("a {}", kind_name(contents.vertex.kind));
}

State::State(std::shared_ptr<const Contents> contents, int /*disambiguation*/)
    : contents_(std::move(contents)) {}

State State::of(Contents contents) {
  return State(std::make_shared<const Contents>(std::move(contents)), 0);
}

State::State() : State(of({})) {}

State::State(std::initializer_list<std::pair<std::string, State>> items) : State(dict(items)) {}

State State::dict(Items items) {
  Contents contents;
  for (auto& [name, item] : items) {
    contents.vertex.children.push_back({std::move(name)});
    contents.children.push_back(std::move(item));
  }
  return of(std::move(contents));
}

State State::list(std::vector<State> items) {
  Contents contents{.vertex = {.kind = VertexKind::kList}, .children = std::move(items)};
  for (size_t i = 0; i < contents.children.size(); ++i)
    contents.vertex.children.push_back({std::to_string(i), kNoId, true});
  return of(std::move(contents));
}

State::State(const at::Tensor& tensor)
    : State(of({.vertex = {.kind = VertexKind::kTensor}, .tensor = tensor})) {}

State::State(const std::vector<at::Tensor>& tensors)
    : State(list(std::vector<State>(tensors.begin(), tensors.end()))) {}

State::State(const at::Generator& generator)
    : State(detail::variable([generator] { return generator_state(generator); },
                             std::bind_front(assign_generator, generator),
                             detail::VariableKind::kGenerator)) {
  if (!generator.defined()) throw InvalidArgumentError("the state holds an undefined generator");
}

State StateTraits<at::Generator>::state(at::Generator& generator) {
  return State::asking([&generator] { return std::as_const(generator); });
}

State::State(Stateful& object) {
  const Accept accept = [&object](const State& saved) -> Assignment {
    return [&object, saved] { object.load_state_dict(saved); };
  };
  const auto describe = [&object, accept](Describer& describer, const std::string& key) {
    describer.note_stateful(object);
    return describer.add_receiver(object.state_dict(), key, accept, {.role = Role::kLoader});
  };
  *this = of({.describe = describe, .accept = accept});
}

State State::asking(std::function<State()> now) { return of({.now = std::move(now)}); }

State State::constant_of(Value value) { return of({.vertex = {.value = std::move(value)}}); }

State State::keeping(std::shared_ptr<const void> owner) const {
  return of({.now = [self = *this] { return self; }, .owner = std::move(owner)});
}

State State::tensor_or_none(const at::Tensor& tensor) {
  return tensor.defined() ? State(tensor) : Value();
}

bool State::is_tensor() const {
  return contents_->vertex.kind == VertexKind::kTensor || contents_->tensor.defined();
}

at::Tensor State::tensor() const {
  if (!is_tensor()) refuse(*this, "a tensor");
  return contents_->tensor;
}

Value State::value() const {
  const Vertex& vertex = contents_->vertex;
  if (contents_->now) return contents_->now().value();
  if (vertex.type_name == kNumbersType) return value_of_numbers(contents_->tensor);
  if (contents_->describe || is_tensor()) refuse(*this, "a value");
  if (vertex.kind == VertexKind::kValue) return vertex.value;
  Value::List flat;
  for (size_t i = 0; i < vertex.children.size(); ++i) {
    const Edge& edge = vertex.children[i];
    const std::optional<int64_t> number = edge.is_integer ? parse_int(edge.name) : std::nullopt;
    if (!vertex.is_sequence()) flat.push_back(number ? Value(*number) : Value(edge.name));
    flat.push_back(contents_->children[i].value());
  }
  if (vertex.kind == VertexKind::kTuple) return Value::tuple(std::move(flat));
  return Value::list(std::move(flat)).with_type(vertex.is_sequence() ? "" : "dict");
}

State::Items State::items() const {
  const Vertex& vertex = contents_->vertex;
  if (contents_->now) return contents_->now().items();
  if (vertex.type_name == kNumbersType) return constant_of(value()).items();
  const bool is_packed =
      vertex.kind == VertexKind::kValue && vertex.value.kind() == Value::Kind::kList;
  if (contents_->describe || (vertex.is_leaf() && !is_packed)) refuse(*this, "a list or a dict");
  Items items;
  if (!is_packed) {
    for (size_t i = 0; i < vertex.children.size(); ++i)
      items.emplace_back(vertex.children[i].name, contents_->children[i]);
  } else if (vertex.value.is_dict()) {
    for (const auto& [name, item] : vertex.value.items()) items.emplace_back(name, item);
  } else {
    for (const Value& item : vertex.value.as_list())
      items.emplace_back(std::to_string(items.size()), item);
  }
  return items;
}

bool State::contains(std::string_view name) const { return find(*this, name).has_value(); }

State State::operator[](std::string_view name) const {
  if (std::optional<State> found = find(*this, name)) return *found;
  std::vector<std::string> names;
  for (const auto& [other, item] : items()) names.push_back(quote(other));
  throw NotFoundError(
      formatted("there is no entry {}. There are {}", quote(name), join_first(names, 10)));
}

State State::operator[](size_t index) const { return (*this)[std::to_string(index)]; }

State per_rank(State state, Resize resize) {
  VertexTraits traits;
  if (resize == Resize::kKeep) traits.on_resize = OnResize::kNothing;
  if (resize == Resize::kWrap) traits.on_resize = OnResize::kRankModuloSaved;
  return State::of(
      {.vertex = {.kind = VertexKind::kPerRank, .children = {{"value"}}, .traits = traits},
       .children = {std::move(state)}});
}

State rng(std::optional<Resize> resize) {
  State::Contents contents =
      per_rank(live_object(describe_default_generators), resize.value_or(Resize::kError))
          .contents();
  if (!resize) contents.vertex.type_name = kGeneratorsType;
  return State::of(std::move(contents));
}

State carried() {
  return live_object([](Describer& describer, const std::string& key) {
    const auto held = describer.carrier_at(key);  // One item, or none.
    if (!describer.is_restoring())
      return describer.visit(describer.carry(*held, key).empty() ? Value() : held->at(0).second,
                             key);
    const auto accept = [held](const State& saved) -> Assignment {
      check_can_be_carried(saved);
      return [held, saved] { *held = {{"", saved}}; };
    };
    const VertexId id =
        describer.add_receiver(Value(), key, accept, {.role = Role::kVariable, .optional = true});
    describer.graph().vertices[id].type_name = kCarrierType;
    return id;
  });
}

State sharded(const at::Tensor& local, Shard shard) {
  return with_shards(local, {{"", std::move(shard)}});
}

State with_shards(State state, std::map<std::string, Shard> shards) {
  return live_object([state = std::move(state), shards = std::move(shards)](
                         Describer& describer, const std::string& key) {
    return describer.visit_sharded(state, key, shards);
  });
}

}  // namespace torchcairn
