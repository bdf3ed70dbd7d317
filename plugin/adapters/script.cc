#include "adapters/script.h"

#include <ATen/core/class_type.h>
#include <torch/csrc/jit/api/object.h>

#include <mutex>
#include <set>

#include "adapters/ownership.h"
#include "adapters/script_aliases.h"
#include "adapters/script_values.h"
#include "adapters/script_writes.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/process_local.h"
#include "base/text.h"

namespace torchcairn {
namespace {

using c10::IValue;
using Object = c10::ivalue::Object;

// The annex in which a module, or one within it, has the attributes that its methods change.
constexpr std::string_view kAssignedName = "_assigned";
// The outermost module's annex with the value of script_aliases().
constexpr std::string_view kAliasesName = "_aliases";

// Such as a manager, or the handle of a save.
bool is_native(const c10::Type& type) {
  return type.annotation_str().find("__torch__.torch.classes.") != std::string::npos;
}

// A module's attributes, with those of its submodules.
struct Inventory {
  struct Attribute {
    std::string path;
    c10::intrusive_ptr<Object> owner;
    size_t slot;

    const IValue& value() const { return owner->getSlot(slot); }
  };

  struct Entry : Attribute {
    bool is_parameter;
    bool is_replaced;  // By a method.
  };

  explicit Inventory(const c10::intrusive_ptr<Object>& module) : writes(*module->type()) {
    add(module, "");
  }

  void add(const c10::intrusive_ptr<Object>& module, const std::string& path) {
    const c10::ClassType& type = *module->type();
    for (size_t slot = 0; slot < type.numAttributes(); ++slot) {
      const IValue& value = module->getSlot(slot);
      const std::string& name = type.getAttributeName(slot);
      const Attribute attribute{join_keys(path, name), module, slot};
      if (value.isModule()) {
        add(value.toObject(), attribute.path);
      } else if (value.isTensor() && (type.is_parameter(slot) || type.is_buffer(slot))) {
        const bool is_parameter = type.is_parameter(slot);
        entries.push_back({attribute, is_parameter, !is_parameter && writes.replaces(type, name)});
      } else if (name == "training") {
        modes.push_back(attribute);
      } else if (writes.changes(type, name) && !is_native(*type.getAttribute(slot))) {
        assigned[path].push_back(attribute);
      } else if (plain_value(value) || type.is_buffer(slot)) {
        settings.push_back(attribute);
      } else {
        add_other(value, attribute.path, 0);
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

  ScriptWrites writes;
  std::vector<Entry> entries;
  std::map<std::string, std::vector<Attribute>> assigned;  // By the paths of their modules.
  std::vector<Attribute> settings;                         // The other plain attributes.
  std::vector<Attribute> modes;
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

void check_module(const Object& module, const Inventory& inventory, const std::string& key) {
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
  for (const auto& entry : inventory.entries) held.insert(entry.value().unsafeToTensorImpl());
  std::vector<std::string> left_out;
  for (const auto& [name, tensor] : inventory.other_tensors) {
    const std::string text = quote(join_keys(key, name));
    if (!held.contains(tensor.unsafeGetTensorImpl()) &&
        (left_out.empty() || left_out.back() != text))
      left_out.push_back(text);
  }
  const std::string advice = formatted(
      "checkpoints leave out {}, which no method of the module changes. Use register_buffer() for "
      "tensors that other code changes",
      join_first(left_out, 10));

  // Freezing removes this attribute, and all others that it can make constants of.
  const bool is_frozen = !module.type()->hasAttribute("training");
  if (inventory.entries.empty() && inventory.assigned.empty() &&
      (is_frozen || !left_out.empty() || key.empty())) {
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

Assignment accept_attribute(const Inventory::Attribute& attribute, const State& saved) {
  if (saved.contents().is_kept) return {};
  if (attribute.value().isGenerator()) return detail::fit(attribute.value().toGenerator(), saved);
  const c10::TypePtr type = attribute.owner->type()->getAttribute(attribute.slot);
  return [attribute, value = script_value_as(type, saved)] {
    attribute.owner->setSlot(attribute.slot, value);
  };
}

// A fallback takes a value that was saved under its own key, as one in a state dict is.
void add_fallback(Describer& describer, VertexId module, const Inventory::Attribute& attribute) {
  const VertexId vertex = describer.graph().add({.traits = {.optional = true}});
  describer.add_target(vertex, std::bind_front(accept_attribute, attribute));
  describer.graph().link(module, attribute.path, vertex);
}

Assignment accept_attributes(const std::vector<Inventory::Attribute>& attributes,
                             const State& saved) {
  std::vector<Assignment> steps;
  for (const Inventory::Attribute& attribute : attributes) {
    const std::string_view name = last_segment(attribute.path);
    if (!saved.contains(name)) continue;
    const State own =
        detail::variable([] { return State(); }, std::bind_front(accept_attribute, attribute));
    steps.push_back(detail::fit(own, saved[name], name));
  }
  return detail::all_of(std::move(steps));
}

// An eager twin neither writes such an annex nor reads it, so a checkpoint may lack any of it.
struct Annex {
  std::string name;
  c10::impl::GenericDict contents{c10::StringType::get(), c10::AnyType::get()};
  Accept accept{};
};

std::vector<Annex> annexes_of(const c10::intrusive_ptr<Object>& module, const Inventory& inventory,
                              bool is_restoring) {
  std::vector<Annex> annexes;
  std::set<std::string> replaced;
  for (const auto& [path, attributes] : inventory.assigned) {
    annexes.push_back({.name = join_keys(path, kAssignedName),
                       .accept = std::bind_front(accept_attributes, attributes)});
    for (const Inventory::Attribute& attribute : attributes) {
      annexes.back().contents.insert(std::string(last_segment(attribute.path)), attribute.value());
      replaced.insert(attribute.path);
    }
  }
  for (const Inventory::Entry& entry : inventory.entries) {
    if (entry.is_replaced) replaced.insert(entry.path);
  }
  if (replaced.empty()) return annexes;
  Annex joints{.name = std::string(kAliasesName),
               .accept = [module](const State& saved) -> Assignment {
                 return [module, aliases = saved.value()] { join_script_aliases(module, aliases); };
               }};
  if (!is_restoring) {
    for (const auto& [path, alias] : script_aliases(module, replaced).items())
      joints.contents.insert(path, script_value(alias));
  }
  if (is_restoring || !joints.contents.empty()) annexes.push_back(std::move(joints));
  return annexes;
}

void add_annex(Describer& describer, VertexId module, const std::string& key, const Annex& annex) {
  const VertexId id = describer.add_receiver(
      state_from_script(without_script_types(annex.contents)), join_keys(key, annex.name),
      annex.accept, {.role = Role::kLoader, .identity = true, .optional = true});
  describer.graph().vertices[id].type_name = kAnnexType;
  describer.graph().link(module, annex.name, id);
}

VertexId describe_script_module(const c10::intrusive_ptr<Object>& module, Describer& describer,
                                const std::string& key) {
  if (!module->type()->is_module())
    with_key(UnsupportedError(formatted("it is a {}, not a module", module->name())), key);
  const Inventory inventory(module);
  check_module(*module, inventory, key);
  const VertexId vertex = describer.add_module(module->name(), [modes = inventory.modes] {
    for (const auto& mode : modes) mode.owner->setSlot(mode.slot, false);
  });
  for (const Inventory::Entry& entry : inventory.entries) {
    const at::Tensor& tensor = entry.value().toTensor();
    if (entry.is_replaced && describer.is_restoring()) {
      describer.graph().link(vertex, entry.path,
                             describer.add_receiver(tensor, join_keys(key, entry.path),
                                                    std::bind_front(accept_attribute, entry)));
    } else {
      describer.add_module_entry(vertex, key, entry.path, tensor, entry.is_parameter);
    }
  }
  for (const Annex& annex : annexes_of(module, inventory, describer.is_restoring()))
    add_annex(describer, vertex, key, annex);
  if (!describer.is_restoring()) return vertex;
  for (const auto& attribute : inventory.settings) add_fallback(describer, vertex, attribute);
  for (const auto& attribute : inventory.modes) add_fallback(describer, vertex, attribute);
  for (const auto& attribute : std::views::join(std::views::values(inventory.assigned)))
    add_fallback(describer, vertex, attribute);
  return vertex;
}

State module_state(const torch::jit::Object& script_module, bool has_variable) {
  c10::intrusive_ptr<Object> module;
  try {
    module = script_module._ivalue();
  } catch (const c10::Error&) {  // LibTorch has no other way to say so.
    throw InvalidArgumentError("a TorchScript module is empty. Load it first");
  }
  Object* const object = module.get();
  const State inside = live_object([object](Describer& describer, const std::string& key) {
    return describe_script_module(c10::intrusive_ptr<Object>::reclaim_copy(object), describer, key);
  });
  const auto owner = std::make_shared<c10::intrusive_ptr<Object>>(module);
  return shared_with_program(
      inside, {owner, object}, [&it = *owner] { return it.use_count(); }, has_variable);
}

}  // namespace

State::State(const torch::jit::Object& script_module)
    : State(module_state(script_module, /*has_variable=*/true)) {}

State::State(torch::jit::Object&& script_module)
    : State(module_state(script_module, /*has_variable=*/false)) {}

ScriptExtras script_extras(const c10::intrusive_ptr<Object>& module, const std::string& key,
                           bool is_restoring) {
  const Inventory inventory(module);
  check_module(*module, inventory, key);
  ScriptExtras extras;
  for (const Annex& annex : annexes_of(module, inventory, is_restoring))
    extras.annexes.insert(annex.name, without_script_types(annex.contents));
  for (const Inventory::Entry& entry : inventory.entries) {
    if (entry.is_replaced) extras.buffers.push_back(entry.path);
  }
  return extras;
}

void restore_script_annex(const c10::intrusive_ptr<Object>& module, const std::string& name,
                          const State& saved) {
  for (const Annex& annex : annexes_of(module, Inventory(module), /*is_restoring=*/true)) {
    if (annex.name == name)
      detail::assign_now(detail::variable([] { return State(); }, annex.accept), saved);
  }
}

}  // namespace torchcairn
