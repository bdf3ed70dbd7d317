#include "interop/archives/tensors.h"

#include <algorithm>

#include "base/text.h"
#include "interop/archives/plain.h"

namespace torchcairn::archives {
namespace {

using Kind = Item::Kind;

constexpr std::string_view kOneRanksSlice =
    "it is only one rank's slice of a tensor. Load each rank's file there with torch.load, and "
    "save the state with torchcairn";

// ("storage", type, record, device, size), and in the oldest files perhaps a part of that.
const Item& storage_among(const Item& arguments) {
  return arguments.part(0).as(Kind::kStorage).part(0);
}

Vertex composite(std::string type_name, Value::Items outline, std::string_view dtype,
                 const Shape& shape) {
  outline.emplace_back("dtype", Value(dtype).with_type("torch.dtype"));
  outline.emplace_back("shape", Value::list_of(shape).with_type("torch.Size"));
  return {.kind = VertexKind::kComposite,
          .value = Value::dict(std::move(outline)),
          .type_name = std::move(type_name)};
}

}  // namespace

bool is_tensor(const Item& item) {
  const bool is_rebuilt = item.module == "torch._utils" || item.module == "torch._tensor";
  return (item.kind == Kind::kObject && is_rebuilt && item.text.starts_with("_rebuild_")) ||
         item.is_a("torch.nn.parameter.Parameter");
}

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
                                                         {"complexdouble", DType::kComplex128},
                                                         {"untyped", DType::kUInt8},
                                                         {"qint8", DType::kInt8},
                                                         {"quint8", DType::kUInt8},
                                                         {"qint32", DType::kInt32}};
  std::string name(type.substr(0, std::min<size_t>(type.rfind("Storage"), 32)));
  for (char& letter : name) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
  const auto found = kOldNames.find(name);
  return found == kOldNames.end() ? dtype_named(name) : found->second;
}

TensorReader::TensorReader(Contents& contents, Archive& archive, const Pickle& pickle)
    : contents_(contents),
      archive_(archive),
      is_big_endian_(archive.has("byteorder") && archive.read("byteorder") == "big"),
      has_partial_sums_(std::ranges::any_of(pickle.items(), [](const Item& it) {
        return it.kind == Kind::kGlobal && it.text.ends_with("Partial");
      })) {}

VertexId TensorReader::add(const Item& tensor, const Place& place) {
  if (!is_tensor(tensor)) throw CorruptionError(key_text(place.key) + " is no tensor");
  if (tensor.text.starts_with("_rebuild_from_type")) return add_subclass(tensor, place);
  if (tensor.text == "Parameter" || tensor.text.starts_with("_rebuild_parameter")) {
    const Item* quantization =
        tensor.arguments->parts.size() > 3 ? tensor.argument(3).find("quant_state") : nullptr;
    if (quantization != nullptr && quantization->kind != Kind::kNone)
      return contents_.add_stand_in("its attributes say how it is quantized");
    return add(tensor.argument(0), {place.key, contents_.enter(place, "").depth});
  }
  return add_made({tensor.text, *tensor.arguments}, place);
}

std::optional<View> TensorReader::view_of(const Item& tensor) const {
  if (!is_tensor(tensor)) return std::nullopt;
  if (!tensor.text.starts_with("_rebuild_from_type"))
    return view_in({tensor.text, *tensor.arguments});
  if (tensor.argument(1).global_name() != "torch.Tensor") return std::nullopt;
  return view_in({tensor.argument(0).text, tensor.argument(2)});
}

VertexId TensorReader::add_made(const Recipe& recipe, const Place& place) {
  if (recipe.function == "_rebuild_sparse_tensor") return add_sparse(recipe.arguments, place);
  if (recipe.function == "_rebuild_qtensor") return add_quantized(recipe.arguments, place);
  const bool is_dense = recipe.function.starts_with("_rebuild_tensor");
  if (recipe.function == "_rebuild_meta_tensor_no_storage" ||
      (is_dense && storage_among(recipe.arguments).part(3).text == "meta"))
    return contents_.add_stand_in("it was saved without data");
  if (recipe.function == "_rebuild_device_tensor_from_cpu_tensor")
    return add(recipe.arguments.part(0), {place.key, contents_.enter(place, "").depth});
  if (std::optional<View> view = view_in(recipe))
    return contents_.add_view(std::move(*view), place.key);
  return contents_.add_unknown(is_dense ? "it is conjugated, negated or of an unknown dtype"
                                        : "it is no plain tensor");
}

// (function, class, its arguments, attributes). An ordinary tensor's attributes are not state.
VertexId TensorReader::add_subclass(const Item& tensor, const Place& place) {
  const Item& type = tensor.argument(1);
  if (type.global_name() == "torch.Tensor")
    return add_made({tensor.argument(0).text, tensor.argument(2)}, place);
  if (type.text == "ShardedTensor") return contents_.add_stand_in(std::string(kOneRanksSlice));
  if (type.text != "DTensor")
    return contents_.add_unknown("it is of the tensor subclass " + quote(type.global_name()));
  const Item& state = tensor.argument(3);
  const Item& slots = state.kind == Kind::kTuple ? state.part(1) : state;
  const std::optional<View> local = view_of(slots.attribute("_local_tensor"));
  const bool is_whole = local && local->shape == tensor.argument(2).part(2).sizes();
  return is_whole && !has_partial_sums_ ? contents_.add_view(*local, place.key)
                                        : contents_.add_stand_in(std::string(kOneRanksSlice));
}

// (layout, (indices..., values, shape)), and whether one of coordinates is coalesced.
VertexId TensorReader::add_sparse(const Item& arguments, const Place& place) {
  if (!arguments.part(0).is_a("torch.serialization._get_layout"))
    return contents_.add_stand_in("it is sparse, in TorchScript's form");
  const std::string_view format = arguments.part(0).argument(0).text;
  const Item& data = arguments.part(1);
  std::vector<std::string_view> names = {"indices"};
  if (format == "torch.sparse_csr" || format == "torch.sparse_bsr") {
    names = {"crow_indices", "col_indices"};
  } else if (format == "torch.sparse_csc" || format == "torch.sparse_bsc") {
    names = {"ccol_indices", "row_indices"};
  }
  const std::optional<View> values = view_of(data.part(names.size()));
  if (!values || (names.size() == 1 && format != "torch.sparse_coo"))
    return contents_.add_unknown("it is sparse in an unknown way");
  names.emplace_back("values");
  const VertexId vertex =
      contents_.graph.add(composite("sparse tensor", {{"format", format}},
                                    dtype_name(values->dtype), data.part(names.size()).sizes()));
  for (size_t i = 0; i < names.size(); ++i) add_part(vertex, names[i], data.part(i), place);
  if (names.size() == 2) {
    const bool is_coalesced = data.parts.size() > 3 && data.part(3).number != 0;
    contents_.graph.link(vertex, "is_coalesced", contents_.graph.add_value(is_coalesced));
  }
  return vertex;
}

// (storage, offset, sizes, strides, (scheme, scale, zero point[, axis]), ...).
VertexId TensorReader::add_quantized(const Item& arguments, const Place& place) {
  static const std::map<std::string_view, std::string_view> kDtypes = {
      {"QInt8Storage", "qint8"}, {"QUInt8Storage", "quint8"}, {"QInt32Storage", "qint32"}};
  const auto dtype = kDtypes.find(storage_among(arguments).part(1).text);
  const Item& scheme = arguments.part(4);
  const bool is_by_channel = scheme.parts.size() > 3;
  if (dtype == kDtypes.end() || is_by_channel != is_tensor(scheme.part(1)))
    return contents_.add_unknown("it is quantized in an unknown way");
  View integers = view_in({"_rebuild_tensor", arguments}).value();
  const VertexId vertex =
      contents_.graph.add(composite("quantized tensor", {}, dtype->second, integers.shape));
  contents_.graph.link(vertex, "integers", contents_.add_view(std::move(integers), place.key));
  add_part(vertex, is_by_channel ? "scales" : "scale", scheme.part(1), place);
  add_part(vertex, is_by_channel ? "zero_points" : "zero_point", scheme.part(2), place);
  if (is_by_channel) add_part(vertex, "axis", scheme.part(3), place);
  return vertex;
}

void TensorReader::add_part(VertexId whole, std::string_view name, const Item& part,
                            const Place& place) {
  const Place inner = contents_.enter(place, name);
  const bool is_number = part.kind == Kind::kInt || part.kind == Kind::kDouble;
  const VertexId child = is_number ? contents_.graph.add_value(plain_value(contents_, part).value())
                                   : add(part, inner);
  contents_.graph.link(whole, std::string(name), child);
}

// (storage, offset, sizes, strides). From version 2 on, there follow requires_grad and the hooks,
// from version 3 on the dtype, and then perhaps flags.
std::optional<View> TensorReader::view_in(const Recipe& recipe) const {
  const bool is_untyped = recipe.function == "_rebuild_tensor_v3";
  const bool may_have_flags = is_untyped || recipe.function == "_rebuild_tensor_v2";
  if (!may_have_flags && recipe.function != "_rebuild_tensor") return std::nullopt;
  const Item& arguments = recipe.arguments;
  const size_t flags = is_untyped ? 7 : 6;
  const Item& storage = storage_among(arguments);
  const std::optional<DType> dtype =
      is_untyped ? dtype_named(arguments.part(6).text) : dtype_of_storage(storage.part(1).text);
  if (!dtype ||
      (may_have_flags && arguments.parts.size() > flags && !arguments.part(flags).parts.empty()))
    return std::nullopt;
  int64_t offset = arguments.part(1).as(Kind::kInt).number;
  if (storage.parts.size() > 5 && storage.part(5).kind == Kind::kTuple &&
      __builtin_add_overflow(offset, storage.part(5).part(1).number, &offset))
    offset = -1;
  return View{.record = archive_.at(formatted("data/{}", storage.part(2).as(Kind::kString).text)),
              .dtype = *dtype,
              .offset = offset,
              .shape = arguments.part(2).sizes(),
              .strides = arguments.part(3).sizes(),
              .is_big_endian = is_big_endian_};
}

}  // namespace torchcairn::archives
