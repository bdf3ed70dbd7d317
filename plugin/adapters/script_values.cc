#include "adapters/script_values.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/class_type.h>
#include <ATen/core/enum_type.h>
#include <torch/csrc/jit/api/object.h>

#include "adapters/describer.h"
#include "base/limits.h"
#include "base/text.h"

namespace torchcairn {
namespace {

using c10::IValue;

// An op cannot tell whether its containers are the caller's or copies, so it assigns nothing.
State constant(Value value) {
  return live_object([value = std::move(value)](Describer& describer, const std::string&) {
    const auto accept = [value](const State& saved) -> Assignment {
      if (saved.value() == value) return [] {};
      throw MismatchError(
          formatted("saved {}, but an op can assign no value. Keep it in a tensor, or read it with "
                    "load_value",
                    saved.value().to_string()));
    };
    const VertexId id = describer.graph().add_value(value);
    describer.add_target(id, accept);
    return id;
  });
}

State state_at_depth(const IValue& value, size_t depth);

bool is_plain_scalar(const IValue& value) {
  return value.isNone() || value.isBool() || value.isInt() || value.isDouble() || value.isString();
}

detail::PlainSize size_of_scalars(c10::ArrayRef<IValue> scalars) {
  if (std::ranges::all_of(scalars, &IValue::isDouble)) return {0, scalars.size() * sizeof(double)};
  if (std::ranges::all_of(scalars, &IValue::isInt)) return {scalars.size(), 0};
  detail::PlainSize size;
  for (const IValue& item : scalars) {
    size.fields += item.isNone() ? 1 : 2;
    if (item.isString()) size.bytes += item.toStringRef().size();
  }
  return size;
}

State convert_sequence(c10::ArrayRef<IValue> elements, VertexKind kind, size_t depth) {
  if (!elements.empty() && std::ranges::all_of(elements, is_plain_scalar)) {
    try {
      size_of_scalars(elements).check();
    } catch (const UnsupportedError& error) {
      return unsupported(std::string(error.message()));
    }
    Value::List values;
    values.reserve(elements.size());
    for (const IValue& item : elements) values.push_back(plain_value(item).value_or(Value()));
    return constant(kind == VertexKind::kTuple ? Value::tuple(std::move(values))
                                               : Value::list(std::move(values)));
  }
  if (elements.size() > kMaxVertices) return unsupported(too_many_vertices());
  std::vector<State> items;
  for (const IValue& item : elements) items.push_back(state_at_depth(item, depth + 1));
  return kind == VertexKind::kTuple ? detail::tuple_of(std::move(items))
                                    : State::list(std::move(items));
}

State convert_dict(const c10::Dict<IValue, IValue>& dict, size_t depth) {
  if (dict.size() > kMaxVertices) return unsupported(too_many_vertices());
  State::Contents contents;
  for (const auto& entry : dict) {
    const IValue& name = entry.key();
    if (!name.isString() && !name.isInt()) return unsupported("a dict needs str or int keys");
    contents.vertex.children.push_back(
        {name.isInt() ? std::to_string(name.toInt()) : name.toStringRef(), kNoId, name.isInt()});
    contents.children.push_back(state_at_depth(entry.value(), depth + 1));
  }
  return State::of(std::move(contents));
}

State convert_object(const c10::ivalue::Object& object, size_t depth) {
  State::Items items;
  for (size_t slot = 0; slot < object.slots().size(); ++slot) {
    items.emplace_back(object.type()->getAttributeName(slot),
                       state_at_depth(object.getSlot(slot), depth + 1));
  }
  return State::dict(std::move(items));
}

// With the name that its class has in Python.
Value value_of_member(const c10::ivalue::EnumHolder& member) {
  std::string name = member.type()->name()->qualifiedName();
  name.erase(0, name.find('.') + 1);  // Drops the leading "__torch__.".
  if (name.find('.') == std::string::npos) name = "__main__." + name;
  return Value::list({name, member.name(), plain_value(member.value()).value_or(Value())})
      .with_type("enum");
}

State state_at_depth(const IValue& value, size_t depth) {
  if (depth > kMaxGraphDepth) return unsupported("it nests too deeply");
  if (value.isTensor()) return value.toTensor();
  if (const std::optional<Value> plain = plain_value(value)) return constant(*plain);
  if (value.isGenerator()) return value.toGenerator();
  if (value.isModule()) return torch::jit::Object(value.toObject());
  if (value.isDevice()) return constant(Value(value.toDevice().str()).with_type("torch.device"));
  if (value.isEnum()) return constant(value_of_member(*value.toEnumHolder()));
  if (value.isObject() && !value.isCustomClass()) return convert_object(value.toObjectRef(), depth);
  if (value.isList()) return convert_sequence(value.toListRef(), VertexKind::kList, depth);
  if (value.isTuple())
    return convert_sequence(value.toTupleRef().elements(), VertexKind::kTuple, depth);
  if (value.isGenericDict()) return convert_dict(value.toGenericDict(), depth);
  return unsupported(formatted("it is a {}", value.tagKind()));
}

IValue member_of(const c10::EnumTypePtr& type, const State& saved) {
  const Value wanted = detail::enum_value(saved);
  for (const auto& [name, value] : type->enumNamesValues()) {
    if (plain_value(value) == wanted)
      return IValue(c10::make_intrusive<c10::ivalue::EnumHolder>(type, name, value));
  }
  throw MismatchError(formatted("{} has no member {}", type->repr_str(), wanted.to_string()));
}

IValue tuple_of_type(const c10::TupleTypePtr& type, const State& saved) {
  const State::Items sources = saved.items();  // Python stores a named tuple as a record.
  if (sources.size() != type->elements().size())
    detail::refuse_length(sources.size(), type->elements().size());
  std::vector<IValue> items;
  for (const auto& [name, source] : sources)
    items.push_back(script_value_as(type->elements()[items.size()], source));
  return c10::ivalue::Tuple::createNamed(std::move(items), type);
}

IValue dict_of_type(const c10::DictType& type, const State& saved) {
  c10::impl::GenericDict dict(type.getKeyType(), type.getValueType());
  const bool has_integers = type.getKeyType()->kind() == c10::TypeKind::IntType;
  for (const auto& [name, source] : detail::dict_items(saved)) {
    const State key = has_integers ? detail::integer_named(name) : Value(name);
    dict.insert(script_value_as(type.getKeyType(), key),
                script_value_as(type.getValueType(), source));
  }
  return dict;
}

IValue object_of_type(const c10::ClassTypePtr& type, const State& saved) {
  auto object = c10::ivalue::Object::create(c10::StrongTypePtr(type->compilation_unit(), type),
                                            type->numAttributes());
  for (size_t slot = 0; slot < type->numAttributes(); ++slot)
    object->setSlot(slot,
                    script_value_as(type->getAttribute(slot), saved[type->getAttributeName(slot)]));
  return object;
}

// An integer is no float here, as long as the union may have one of its own.
IValue alternative_of(const c10::Type& type, const State& saved) {
  std::vector<c10::TypePtr> types = type.containedTypes().vec();
  std::ranges::stable_partition(
      types, [](const auto& it) { return it->kind() != c10::TypeKind::FloatType; });
  for (const c10::TypePtr& alternative : types) {
    try {
      return script_value_as(alternative, saved);
    } catch (const CheckpointError&) {
      if (alternative == types.back()) throw;
    }
  }
  return {};
}

}  // namespace

std::optional<Value> plain_value(const IValue& value) {
  if (value.isNone()) return Value();
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  return std::nullopt;
}

State state_from_script(const IValue& value) { return state_at_depth(value, 0); }

IValue script_value(const Value& value) {
  if (value.type().empty()) {
    if (value.is_none()) return {};
    if (value.kind() == Value::Kind::kBool) return value.as_bool();
    if (value.kind() == Value::Kind::kInt) return value.as_int();
    if (value.kind() == Value::Kind::kDouble) return value.as_double();
    if (value.kind() == Value::Kind::kString) return value.as_string();
  }
  if (value.kind() == Value::Kind::kList && (value.type().empty() || value.type() == "tuple")) {
    std::vector<IValue> items;
    for (const Value& item : value.as_list()) items.push_back(script_value(item));
    if (!value.type().empty()) return c10::ivalue::Tuple::create(std::move(items));
    const auto is_like_first = [&](const IValue& item) { return *item.type() == *items[0].type(); };
    const bool is_uniform = !items.empty() && std::ranges::all_of(items, is_like_first);
    c10::impl::GenericList list(is_uniform ? items[0].type() : c10::AnyType::get());
    for (IValue& item : items) list.push_back(std::move(item));
    return list;
  }
  throw UnsupportedError(formatted(
      "TorchScript takes None, a bool, a number, a string, or a list or tuple of those, not {}",
      value.to_string().substr(0, 60)));
}

IValue script_value_as(const c10::TypePtr& type, const State& saved) {
  using enum c10::TypeKind;
  if (detail::is_none(saved) && c10::NoneType::get()->isSubtypeOf(*type)) return {};
  switch (type->kind()) {
    case TensorType:
      return saved.tensor();
    case DeviceObjType:
      return c10::Device(saved.value().as_string());
    case GeneratorType: {
      const at::Generator generator = at::detail::createCPUGenerator();
      if (saved.tensor().sizes() != generator_state(generator).sizes())
        throw MismatchError("it is the state of no generator for the CPU. Make the live one first");
      if (!detail::is_trial()) set_generator_state(generator, saved.tensor());
      return generator;
    }
    case OptionalType:
    case UnionType:
      return alternative_of(*type, saved);
    case EnumType:
      return member_of(type->expect<c10::EnumType>(), saved);
    case TupleType:
      return tuple_of_type(type->expect<c10::TupleType>(), saved);
    case DictType:
      return dict_of_type(type->expectRef<c10::DictType>(), saved);
    case ClassType:
      return object_of_type(type->expect<c10::ClassType>(), saved);
    case ListType: {
      c10::impl::GenericList list(type->containedType(0));
      for (const State& item : detail::list_items(saved))
        list.push_back(script_value_as(type->containedType(0), item));
      return list;
    }
    default:
      break;
  }
  IValue value = script_value(saved.value());
  if (value.isInt() && type->kind() == FloatType) value = static_cast<double>(value.toInt());
  if (value.type()->isSubtypeOf(*type)) return value;
  throw MismatchError(formatted("saved {}, but the attribute's type is {}",
                                saved.value().to_string().substr(0, 60), type->annotation_str()));
}

IValue without_script_types(const IValue& value) {
  const auto converted_items = [](c10::ArrayRef<IValue> items) {
    return c10::fmap(items, without_script_types);
  };
  if (value.isEnum()) return value.toEnumHolder()->value();
  if (value.isGenerator()) return generator_state(value.toGenerator());
  if (value.isDevice()) return value.toDevice().str();
  if (value.isTuple())
    return c10::ivalue::Tuple::create(converted_items(value.toTupleRef().elements()));
  if (value.isList()) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const IValue& item : converted_items(value.toListRef())) list.push_back(item);
    return list;
  }
  c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict())
      dict.insert(entry.key(), without_script_types(entry.value()));
  } else if (value.isObject() && !value.isCustomClass()) {
    const c10::ivalue::Object& object = value.toObjectRef();
    for (size_t slot = 0; slot < object.slots().size(); ++slot)
      dict.insert(object.type()->getAttributeName(slot),
                  without_script_types(object.getSlot(slot)));
  } else {
    return value;
  }
  return dict;
}

State state_from_tuples(const IValue& value) {
  if (value.isTensor()) return value.toTensor();
  if (!value.isTuple()) return plain_value(value).value_or(Value());
  const c10::ArrayRef<IValue> parts = value.toTupleRef().elements();
  std::vector<State> items = c10::fmap(parts.back().toTupleRef().elements(), state_from_tuples);
  if (parts.size() == 2) return State::list(std::move(items));
  State::Items entries;
  for (const IValue& name : parts[1].toTupleRef().elements())
    entries.emplace_back(name.toStringRef(), items.at(entries.size()));
  return State::dict(std::move(entries));
}

}  // namespace torchcairn
