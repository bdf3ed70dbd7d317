#include "interop/libtorch/values.h"

#include <algorithm>

#include "base/limits.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn::libtorch {
namespace {

using ItemKind = Item::Kind;

// "FloatStorage" and the like.
std::optional<DType> dtype_of_storage(std::string_view type) {
  static const std::map<std::string, DType> kOldNames = {{"byte", DType::kUInt8},
                                                         {"char", DType::kInt8},
                                                         {"short", DType::kInt16},
                                                         {"int", DType::kInt32},
                                                         {"long", DType::kInt64},
                                                         {"half", DType::kFloat16},
                                                         {"float", DType::kFloat32},
                                                         {"double", DType::kFloat64},
                                                         {"complexhalf", DType::kComplex32},
                                                         {"complexfloat", DType::kComplex64},
                                                         {"complexdouble", DType::kComplex128}};
  std::string name(type.substr(0, type.rfind("Storage")));
  for (char& letter : name) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
  const auto found = kOldNames.find(name);
  return found == kOldNames.end() ? dtype_named(name) : found->second;
}

Shape sizes_in(const Item& tuple) {
  if (tuple.parts.size() > kMaxTensorRank)
    throw UnsupportedError(formatted("it has a tensor of more than {} axes", kMaxTensorRank));
  Shape sizes;
  for (const Item* size : tuple.as(ItemKind::kTuple).parts)
    sizes.push_back(size->as(ItemKind::kInt).number);
  return sizes;
}

NodeId add_pickled_tensor(Contents& contents, const Archive& archive, const Item& call,
                          const std::string& key) {
  if (call.text == "_rebuild_qtensor") return contents.add_stand_in(key, "it is quantized");
  if (call.text != "_rebuild_tensor_v2")
    return contents.add_stand_in(key, "it is sparse, or otherwise no plain tensor");
  // (storage, offset, sizes, strides, requires_grad, hooks), and perhaps flags.
  const Item& arguments = call.part(0);
  // ("storage", type, record, device, size).
  const Item& storage = arguments.part(0).as(ItemKind::kStorage).part(0);
  const std::optional<DType> dtype = dtype_of_storage(storage.part(1).as(ItemKind::kGlobal).text);
  if (!dtype) return contents.add_stand_in(key, "it is in a " + quote(storage.part(1).text));
  if (storage.part(3).text == "meta")
    return contents.add_stand_in(key, "it was saved without data");
  if (arguments.parts.size() > 6 && !arguments.part(6).parts.empty())
    return contents.add_stand_in(key, "it is a conjugated or negated view");
  return contents.add_view(
      {.record = &archive.at(formatted("data/{}", storage.part(2).as(ItemKind::kString).text)),
       .dtype = *dtype,
       .offset = arguments.part(1).as(ItemKind::kInt).number,
       .shape = sizes_in(arguments.part(2)),
       .strides = sizes_in(arguments.part(3))},
      key);
}

bool is_plain_item(const Item* item) { return item->kind <= ItemKind::kString; }

Value plain_value_of(Contents& contents, const Item& item) {
  contents.spend(sizeof(Value) + item.text.size());
  if (item.kind == ItemKind::kBool) return item.number != 0;
  if (item.kind == ItemKind::kInt) return item.number;
  if (item.kind == ItemKind::kDouble) return item.real;
  return item.kind == ItemKind::kString ? Value(item.text) : Value();
}

NodeId add_sequence(Contents& contents, const Archive& archive, const Item& item,
                    const Place& place) {
  const bool is_tuple = item.kind == ItemKind::kTuple;
  // A list of plain things is one value, as in a save.
  if (!item.parts.empty() && std::ranges::all_of(item.parts, is_plain_item)) {
    Value::List values;
    for (const Item* part : item.parts) values.push_back(plain_value_of(contents, *part));
    return contents.graph.add_value((is_tuple ? Value::tuple : Value::list)(std::move(values)));
  }
  const NodeId node = contents.graph.add({.kind = is_tuple ? NodeKind::kTuple : NodeKind::kList});
  for (size_t i = 0; i < item.parts.size(); ++i) {
    const Place inner = contents.enter(place, std::to_string(i));
    contents.graph.link(node, i, add_item(contents, archive, item.part(i), inner));
  }
  return node;
}

NodeId add_dict(Contents& contents, const Archive& archive, const Item& item, const Place& place) {
  contents.spend(item.parts.size());
  for (size_t i = 0; i < item.parts.size(); i += 2) {
    if (item.part(i).kind != ItemKind::kString && item.part(i).kind != ItemKind::kInt)
      return contents.add_stand_in(place.key, "its keys are neither strings nor integers");
  }
  const NodeId node = contents.graph.add({.kind = NodeKind::kDict});
  for (size_t i = 0; i < item.parts.size(); i += 2) {
    const Item& key = item.part(i);
    const bool is_integer = key.kind == ItemKind::kInt;
    std::string name = is_integer ? std::to_string(key.number) : std::string(key.text);
    const NodeId child = add_item(contents, archive, item.part(i + 1), contents.enter(place, name));
    contents.graph.nodes[node].children.push_back({std::move(name), child, is_integer});
  }
  return node;
}

}  // namespace

bool is_tensor(const Item& item) {
  return item.kind == ItemKind::kCall && item.module == "torch._utils" &&
         item.text.starts_with("_rebuild_");
}

NodeId add_item(Contents& contents, const Archive& archive, const Item& item, const Place& place) {
  if (is_plain_item(&item)) return contents.graph.add_value(plain_value_of(contents, item));
  if (is_tensor(item)) return add_pickled_tensor(contents, archive, item, place.key);
  if (item.kind == ItemKind::kList || item.kind == ItemKind::kTuple)
    return add_sequence(contents, archive, item, place);
  if (item.kind == ItemKind::kDict) return add_dict(contents, archive, item, place);
  return contents.add_stand_in(place.key, "it is a " + quote(item.global_name()));
}

}  // namespace torchcairn::libtorch
