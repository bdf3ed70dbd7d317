#include "adapters/script.h"

#include <ATen/core/class_type.h>
#include <torch/csrc/jit/api/object.h>

#include <mutex>
#include <set>

#include "adapters/describer.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/process_local.h"
#include "base/text.h"

namespace torchcairn {
namespace {

using c10::IValue;
using Object = c10::ivalue::Object;

// A module's attributes, with those of its submodules.
struct Inventory {
  struct Entry {
    std::string name;
    at::Tensor tensor;
    bool is_parameter;
  };

  struct Attribute {
    std::string name;
    c10::intrusive_ptr<Object> owner;
    size_t slot;
  };

  explicit Inventory(const c10::intrusive_ptr<Object>& module) { add(module, ""); }

  void add(const c10::intrusive_ptr<Object>& module, const std::string& path) {
    const c10::ClassType& type = *module->type();
    for (size_t slot = 0; slot < type.numAttributes(); ++slot) {
      const IValue& value = module->getSlot(slot);
      const std::string name = join_keys(path, type.getAttributeName(slot));
      if (value.isModule()) {
        add(value.toObject(), name);
      } else if (value.isTensor() && (type.is_parameter(slot) || type.is_buffer(slot))) {
        entries.push_back({name, value.toTensor(), type.is_parameter(slot)});
      } else if (plain_value(value)) {
        attributes.push_back({name, module, slot});
      } else {
        add_other(value, name, 0);
      }
    }
  }

  void add_other(const IValue& value, const std::string& name, size_t depth) {
    const auto add_item = [&](const IValue& item) { add_other(item, name, depth + 1); };
    if (depth > kMaxValueDepth) return;
    if (value.isTensor()) {
      if (value.toTensor().defined()) other_tensors.emplace_back(name, value.toTensor());
    } else if (value.isCustomClass()) {
      const std::string type = value.toObjectRef().name();
      if (!type.starts_with("__torch__.torch.classes.torchcairn.")) opaque.emplace_back(name, type);
    } else if (value.isObject()) {
      std::ranges::for_each(value.toObjectRef().slots(), add_item);
    } else if (value.isList()) {
      std::ranges::for_each(value.toListRef(), add_item);
    } else if (value.isTuple()) {
      std::ranges::for_each(value.toTupleRef().elements(), add_item);
    } else if (value.isGenericDict()) {
      for (const auto& entry : value.toGenericDict()) add_item(entry.value());
    }
  }

  std::vector<Entry> entries;
  std::vector<Attribute> attributes;  // The plain ones.
  std::vector<std::pair<std::string, at::Tensor>> other_tensors;
  std::vector<std::pair<std::string, std::string>> opaque;  // With their types.
};

void warn_once(const std::string& line) {
  struct Warned {
    std::mutex mutex;
    std::set<std::string> lines;
  };
  auto& warned = process_local<Warned>();
  const std::scoped_lock lock(warned.mutex);
  if (warned.lines.insert(line).second) log_warning(line);
}

void check(const Object& module, const Inventory& inventory, const std::string& key) {
  for (const auto& [name, type] : inventory.opaque) {
    // Packed weights stand in for parameters. Other objects are left out, as in an eager module.
    if (type.find("Packed") == std::string::npos && !type.ends_with("OpContext") &&
        !type.ends_with("CellParamsBase")) {
      warn_once(
          formatted("{} is a {}, which checkpoints leave out", quote(join_keys(key, name)), type));
      continue;
    }
    with_key(UnsupportedError(formatted("it is a {}, whose weights cannot be reached. Checkpoint "
                                        "the module before quantizing or packing it",
                                        type)),
             join_keys(key, name));
  }

  std::set<const void*> held;
  for (const auto& entry : inventory.entries) held.insert(entry.tensor.unsafeGetTensorImpl());
  std::vector<std::string> left_out;
  for (const auto& [name, tensor] : inventory.other_tensors) {
    const std::string text = quote(join_keys(key, name));
    if (!held.contains(tensor.unsafeGetTensorImpl()) &&
        (left_out.empty() || left_out.back() != text))
      left_out.push_back(text);
  }
  const std::string advice = formatted(
      "checkpoints leave out {}: only parameters and buffers are a module's state. Use "
      "register_buffer() for tensors that change",
      join_first(left_out, 10));

  // Freezing removes this attribute, and all others that it can make constants of.
  const bool is_frozen = !module.type()->hasAttribute("training");
  if (inventory.entries.empty() && (is_frozen || !left_out.empty() || key.empty())) {
    with_key(UnsupportedError(formatted("the module has no parameters or buffers. {}",
                                        left_out.empty() ? "Freezing makes constants of them, so "
                                                           "checkpoint a module before freezing it"
                                                         : "Also, " + advice)),
             key);
  }
  if (!left_out.empty()) warn_once(advice);
  if (is_frozen) {
    warn_once(formatted(
        "if {} is a frozen module, checkpoints hold only the attributes that freezing preserved",
        key_text(key)));
  }
}

// It takes a value that was saved under its key. A save leaves it out, as for an eager module.
void add_attribute(Describer& describer, NodeId module, const Inventory::Attribute& attribute) {
  const auto accept = [attribute](const State& saved) -> Assignment {
    const c10::TypePtr type = attribute.owner->type()->getAttribute(attribute.slot);
    IValue value = script_value(saved.value());
    if (value.isInt() && type->kind() == c10::TypeKind::FloatType)
      value = static_cast<double>(value.toInt());
    if (!value.type()->isSubtypeOf(*type)) {
      throw MismatchError(formatted("saved {}, but the attribute's type is {}",
                                    saved.value().to_string(), type->annotation_str()));
    }
    return [attribute, value] { attribute.owner->setSlot(attribute.slot, value); };
  };
  const NodeId node = describer.graph().add({.traits = {.optional = true}});
  describer.add_target(node, accept);
  describer.graph().link(module, attribute.name, node);
}

State module_state(c10::intrusive_ptr<Object> module) {
  return live_object([module = std::move(module)](Describer& describer, const std::string& key) {
    if (!module->type()->is_module())
      with_key(UnsupportedError(formatted("it is a {}, not a module", module->name())), key);
    const Inventory inventory(module);
    check(*module, inventory, key);
    const NodeId node = describer.add_module(module->name());
    for (const auto& entry : inventory.entries)
      describer.add_module_entry(node, key, entry.name, entry.tensor, entry.is_parameter);
    for (const auto& attribute : inventory.attributes) {
      if (describer.is_restoring()) add_attribute(describer, node, attribute);
    }
    return node;
  });
}

// Fails when it is described, where its key is known and the other ranks hear of it.
State unsupported(std::string why) {
  return live_object([why = std::move(why)](Describer&, const std::string& key) -> NodeId {
    with_key(UnsupportedError(why), key);
  });
}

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
    const NodeId id = describer.graph().add_value(value);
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

State convert_sequence(c10::ArrayRef<IValue> elements, NodeKind kind, size_t depth) {
  if (!elements.empty() && std::ranges::all_of(elements, is_plain_scalar)) {
    try {
      size_of_scalars(elements).check();
    } catch (const UnsupportedError& error) {
      return unsupported(std::string(error.message()));
    }
    Value::List values;
    values.reserve(elements.size());
    for (const IValue& item : elements) values.push_back(plain_value(item).value_or(Value()));
    return constant(kind == NodeKind::kTuple ? Value::tuple(std::move(values))
                                             : Value::list(std::move(values)));
  }
  if (elements.size() > kMaxNodes) return unsupported(too_many_nodes());
  std::vector<State> items;
  for (const IValue& item : elements) items.push_back(state_at_depth(item, depth + 1));
  State::Contents contents = State::list(std::move(items)).contents();
  contents.node.kind = kind;
  return State::of(std::move(contents));
}

State convert_dict(const c10::Dict<IValue, IValue>& dict, size_t depth) {
  if (dict.size() > kMaxNodes) return unsupported(too_many_nodes());
  State::Contents contents;
  for (const auto& entry : dict) {
    const IValue& name = entry.key();
    if (!name.isString() && !name.isInt()) return unsupported("a dict needs str or int keys");
    contents.node.children.push_back(
        {name.isInt() ? std::to_string(name.toInt()) : name.toStringRef(), kNoId, name.isInt()});
    contents.children.push_back(state_at_depth(entry.value(), depth + 1));
  }
  return State::of(std::move(contents));
}

State state_at_depth(const IValue& value, size_t depth) {
  if (depth > kMaxGraphDepth) return unsupported("it nests too deeply");
  if (value.isTensor()) return value.toTensor();
  if (const std::optional<Value> plain = plain_value(value)) return constant(*plain);
  if (value.isGenerator()) return value.toGenerator();
  if (value.isObject()) return module_state(value.toObject());
  if (value.isList()) return convert_sequence(value.toListRef(), NodeKind::kList, depth);
  if (value.isTuple())
    return convert_sequence(value.toTupleRef().elements(), NodeKind::kTuple, depth);
  if (value.isGenericDict()) return convert_dict(value.toGenericDict(), depth);
  return unsupported(formatted("it is a {}", value.tagKind()));
}

}  // namespace

State::State(const torch::jit::Object& script_module)
    : State(module_state(script_module._ivalue())) {}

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

void check_script_module(const c10::intrusive_ptr<Object>& module, const std::string& key) {
  check(*module, Inventory(module), key);
}

}  // namespace torchcairn
