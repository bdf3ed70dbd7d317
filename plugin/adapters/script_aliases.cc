#include "adapters/script_aliases.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/class_type.h>
#include <c10/core/GradMode.h>

#include "base/limits.h"
#include "base/text.h"
#include "graph/keys.h"
#include "torchcairn/plain.h"

namespace torchcairn {
namespace {

using c10::IValue;

// A tensor or a mutable container, somewhere in a module.
struct Place {
  std::string path;
  std::string attribute;  // The path of the attribute that it is, or is in.
  IValue value;
  std::function<void(const IValue&)> assign;  // Empty for a parameter.
  bool is_entry = false;                      // A parameter or a buffer.
};

// The same container is entered only once.
class Places {
 public:
  explicit Places(const c10::intrusive_ptr<c10::ivalue::Object>& module) {
    add_slots(module, {}, 0);
  }

  std::vector<Place> all;

 private:
  void add_slots(const c10::intrusive_ptr<c10::ivalue::Object>& object, const Place& owner,
                 size_t depth) {
    const c10::ClassType& type = *object->type();
    for (size_t slot = 0; slot < type.numAttributes(); ++slot) {
      Place place{join_keys(owner.path, type.getAttributeName(slot)), owner.attribute,
                  object->getSlot(slot),
                  [object, slot](const IValue& it) { object->setSlot(slot, it); }};
      if (type.is_module()) {
        place.attribute = place.path;
        place.is_entry = type.is_parameter(slot) || type.is_buffer(slot);
        if (type.is_parameter(slot)) place.assign = nullptr;
      }
      add(place, depth + 1);
    }
  }

  void add(const Place& place, size_t depth) {
    const IValue& value = place.value;
    const bool is_object = value.isObject() && !value.isCustomClass();
    if (value.isTensor() || value.isList() || value.isGenericDict() ||
        (is_object && !value.isModule()))
      all.push_back(place);
    if (depth > kMaxGraphDepth || !value.isPtrType() ||
        !entered_.insert(value.internalToPointer()).second)
      return;
    const auto add_item = [&](const std::string& name, const IValue& item, const auto& assign) {
      if (item.isPtrType())
        add({join_keys(place.path, name), place.attribute, item, assign}, depth + 1);
    };
    if (is_object) {
      add_slots(value.toObject(), place, depth);
    } else if (value.isList()) {
      for (size_t i = 0; const IValue& item : value.toListRef()) {
        add_item(std::to_string(i), item,
                 [list = value.toList(), i](const IValue& it) { list.set(i, it); });
        ++i;
      }
    } else if (value.isTuple()) {
      for (size_t i = 0; const IValue& item : value.toTupleRef().elements()) {
        add_item(std::to_string(i), item, [tuple = value.toTuple(), i](const IValue& it) {
          tuple->unsafeSetElement(i, it);
        });
        ++i;
      }
    } else if (value.isGenericDict()) {
      for (const auto& entry : value.toGenericDict())
        add_item(c10::str(entry.key()), entry.value(),
                 [dict = value.toGenericDict(), key = entry.key()](const IValue& it) {
                   dict.insert_or_assign(key, it);
                 });
    }
  }

  std::set<const void*> entered_;
};

bool has_memory(const IValue& value) {
  return value.isTensor() && value.toTensor().has_storage() && value.toTensor().numel() > 0;
}

// In elements, from a tensor's first to past its last.
int64_t reach_of(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  int64_t extent = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) extent += (sizes[axis] - 1) * strides[axis];
  return extent;
}

bool covers(const at::Tensor& base, c10::IntArrayRef sizes, c10::IntArrayRef strides,
            int64_t offset) {
  return base.is_non_overlapping_and_dense() && sizes.size() == strides.size() && offset >= 0 &&
         offset + reach_of(sizes, strides) <= base.numel();
}

// [base] for a container. For a tensor, then the base's strides, and its own sizes, strides and
// offset.
std::optional<Value> alias_value(const Place& place, const Place& base) {
  if (!place.value.isTensor()) return Value::list({base.path});
  const at::Tensor& view = place.value.toTensor();
  const at::Tensor& whole = base.value.toTensor();
  const int64_t offset = view.storage_offset() - whole.storage_offset();
  if (view.dtype() != whole.dtype() || !covers(whole, view.sizes(), view.strides(), offset))
    return std::nullopt;
  return Value::list({base.path, to_value(whole.strides().vec()), to_value(view.sizes().vec()),
                      to_value(view.strides().vec()), offset});
}

void join_view(const Place& place, const Place& base, const Value::List& alias) {
  using Numbers = std::vector<int64_t>;
  const at::Tensor& own = place.value.toTensor();
  const at::Tensor& whole = base.value.toTensor();
  const auto strides = from_value<Numbers>(alias.at(3));
  const int64_t offset = alias.at(4).as_int();
  if (own.dtype() != whole.dtype() || own.device() != whole.device() ||
      whole.strides() != from_value<Numbers>(alias[1]) ||
      own.sizes() != from_value<Numbers>(alias[2]) || !covers(whole, own.sizes(), strides, offset))
    return;
  const c10::NoGradGuard no_gradients;
  const at::Tensor view =
      whole.detach().as_strided(own.sizes(), strides, whole.storage_offset() + offset);
  if (alias.size() > 5) view.copy_(own.clone());
  place.assign(view);
}

}  // namespace

Value script_aliases(const c10::intrusive_ptr<c10::ivalue::Object>& module,
                     const std::set<std::string>& replaced) {
  const Places places(module);
  std::map<const void*, std::vector<const Place*>> groups;
  for (const Place& place : places.all) {
    if (has_memory(place.value))
      groups[place.value.toTensor().storage().unsafeGetStorageImpl()].push_back(&place);
    if (!place.value.isTensor()) groups[place.value.internalToPointer()].push_back(&place);
  }
  const auto is_replaced = [&](const Place* it) { return replaced.contains(it->attribute); };
  // A container's base is one that a restore fills. A tensor's is the largest, and if it can be,
  // stays.
  const auto fitness = [&](const Place* it) {
    if (!it->value.isTensor()) return std::tuple(int64_t{0}, false, is_replaced(it));
    const at::Tensor& tensor = it->value.toTensor();
    return std::tuple(tensor.is_non_overlapping_and_dense() ? tensor.numel() : 0, !it->assign,
                      it->is_entry);
  };
  std::map<std::string, Value> aliases;
  for (const auto& [memory, group] : groups) {
    if (std::ranges::none_of(group, is_replaced)) continue;
    const Place* base = std::ranges::max(group, {}, fitness);
    for (const Place* place : group) {
      std::optional<Value> alias =
          place != base && place->assign ? alias_value(*place, *base) : std::nullopt;
      if (!alias) continue;
      Value::List fields = alias->as_list();
      // A base that is not saved gets its elements from the view.
      if (fields.size() > 1 && is_replaced(place) && !is_replaced(base) && !base->is_entry &&
          at::has_internal_overlap(place->value.toTensor()) != at::MemOverlap::Yes)
        fields.emplace_back(true);
      aliases.emplace(place->path, Value::list(std::move(fields)));
    }
  }
  return to_value(aliases);
}

void join_script_aliases(const c10::intrusive_ptr<c10::ivalue::Object>& module,
                         const Value& aliases) {
  const Places places(module);
  std::map<std::string_view, const Place*> by_path;
  for (const Place& place : places.all) by_path.emplace(place.path, &place);
  for (const auto& [path, alias] : aliases.items()) {
    const auto place = by_path.find(path);
    const auto base = by_path.find(alias.as_list().at(0).as_string());
    if (place == by_path.end() || base == by_path.end() || !place->second->assign) continue;
    const IValue& own = place->second->value;
    const IValue& whole = base->second->value;
    if (has_memory(own) && has_memory(whole)) {
      join_view(*place->second, *base->second, alias.as_list());
    } else if (!own.isTensor() && *own.type() == *whole.type()) {
      place->second->assign(whole);
    }
  }
}

}  // namespace torchcairn
