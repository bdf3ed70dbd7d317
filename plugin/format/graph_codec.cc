#include <algorithm>
#include <map>

#include "base/dtype.h"
#include "format/little_endian.h"
#include "format/proto_conversion.h"
#include "graph/marks.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

bool is_packable(const Value::List& items, Value::Kind kind) {
  return !items.empty() && std::ranges::all_of(items, [&](const Value& item) {
    return item.kind() == kind && item.type().empty();
  });
}

void list_to_proto(const Value::List& items, proto::Value& out, size_t depth) {
  if (is_packable(items, Value::Kind::kInt)) {
    for (const Value& item : items) out.mutable_integers()->add_items(item.as_int());
  } else if (is_packable(items, Value::Kind::kDouble)) {
    for (const Value& item : items) out.mutable_reals()->add_items(item.as_double());
  } else {
    proto::Value::List& list = *out.mutable_list();
    for (const Value& item : items) to_proto(item, *list.add_items(), depth + 1);
  }
}

void unpack_doubles(std::string_view packed, proto::Value::Doubles& out) {
  out.mutable_items()->Reserve(static_cast<int>(packed.size() / sizeof(double)));
  for (size_t at = 0; at + sizeof(double) <= packed.size(); at += sizeof(double))
    out.add_items(read_fixed<double>(packed, at));
}

Value untyped_from_proto(const proto::Value& in, size_t depth) {
  switch (in.kind_case()) {
    case proto::Value::kFlag:
      return in.flag();
    case proto::Value::kInteger:
      return in.integer();
    case proto::Value::kReal:
      return in.real();
    case proto::Value::kText:
      return in.text();
    case proto::Value::kIntegers:
      return Value::list_of(in.integers().items());
    case proto::Value::kReals:
      return Value::list_of(in.reals().items());
    case proto::Value::kList: {
      Value::List items;
      for (const proto::Value& item : in.list().items())
        items.push_back(from_proto(item, depth + 1));
      return Value::list(std::move(items));
    }
    case proto::Value::KIND_NOT_SET:
      break;
  }
  return {};
}

bool is_decimal(std::string_view name) {
  if (name.starts_with('-')) name.remove_prefix(1);
  return !name.empty() && name.find_first_not_of("0123456789") == std::string_view::npos;
}

Vertex vertex_from_proto(const proto::TrackableObject& in,
                         const proto::TrackableObjectGraph& graph) {
  expect_sound(proto::TrackableObject::Kind_IsValid(in.kind()), "a vertex is of an unknown kind");
  Vertex vertex{.kind = static_cast<VertexKind>(in.kind()), .type_name = in.type_name()};
  if (in.has_value()) vertex.value = from_proto(in.value());
  expect_sound(!vertex.is_leaf() || in.children_size() + in.annexes_size() == 0,
               "a leaf has children");
  if (vertex.kind == VertexKind::kTensor) {
    expect_sound(std::cmp_less(in.tensor(), graph.tensors_size()), "a vertex refers to no tensor");
    vertex.tensor = in.tensor();
  }
  expect_sound(
      vertex.kind != VertexKind::kModule || vertex.value.is_none() || vertex.value.is_dict(),
      "a module's versions are not a dict");
  expect_sound(vertex.kind != VertexKind::kComposite || vertex.value.is_dict(),
               "a composite tensor has no outline");
  vertex.children.reserve(in.children_size());
  for (const auto* edges : {&in.children(), &in.annexes()}) {
    for (const proto::ObjectReference& edge : *edges) {
      expect_sound(std::cmp_less(edge.node_id(), graph.nodes_size()), "an edge leads to no vertex");
      expect_sound(!edge.is_integer() || is_decimal(edge.local_name()), "an index is not a number");
      vertex.children.push_back({edge.local_name(), edge.node_id(), edge.is_integer()});
    }
  }
  return vertex;
}

TensorSpec spec_from_proto(const proto::TensorSpec& in, const proto::TrackableObjectGraph& graph) {
  TensorSpec spec{.dtype = stored_dtype_numbered(in.dtype()),
                  .stored_dtype = stored_dtype_numbered(in.stored_dtype() != 0 ? in.stored_dtype()
                                                                               : in.dtype()),
                  .shape = {in.shape().begin(), in.shape().end()},
                  .order = in.memory_order(),
                  .differed = in.differed()};
  expect_sound(is_valid_order(spec.order, spec.shape.size()), "a memory order is not of its axes");
  expect_sound(is_valid_shape(spec.shape), "a tensor's shape is negative or too large");
  expect_sound(spec.dtype == spec.stored_dtype ||
                   (is_floating(spec.dtype) && is_floating(spec.stored_dtype)),
               "a tensor is stored in a type that it cannot be");
  expect_sound(std::cmp_less_equal(in.layout(), graph.layouts_size()),
               "a tensor refers to no layout");
  if (in.layout() > 0) spec.layout = graph.layouts(static_cast<int>(in.layout() - 1));
  return spec;
}

}  // namespace

DType stored_dtype_numbered(uint32_t number) {
  const std::optional<DType> dtype = dtype_numbered(number);
  if (!dtype) throw CorruptionError("a tensor has an unknown dtype");
  return *dtype;
}

void to_proto(const Value& value, proto::Value& out, size_t depth) {
  if (depth > kMaxValueDepth) {
    throw UnsupportedError(
        formatted("a plain value nests more than {} levels deep", kMaxValueDepth));
  }
  if (!value.type().empty()) out.set_type(value.type());
  switch (value.kind()) {
    case Value::Kind::kNone:
      break;
    case Value::Kind::kBool:
      out.set_flag(value.as_bool());
      break;
    case Value::Kind::kInt:
      out.set_integer(value.as_int());
      break;
    case Value::Kind::kDouble:
      out.set_real(value.as_double());
      break;
    case Value::Kind::kString:
      out.set_text(value.as_string());
      break;
    case Value::Kind::kList:
      list_to_proto(value.as_list(), out, depth);
      break;
  }
}

Value from_proto(const proto::Value& in, size_t depth) {
  expect_sound(depth <= kMaxValueDepth, "a value nests too deeply");
  return untyped_from_proto(in, depth).with_type(in.type());
}

void to_proto(const Graph& graph, proto::TrackableObjectGraph& out, bool is_stored) {
  for (const Vertex& vertex : graph.vertices) {
    proto::TrackableObject& object = *out.add_nodes();
    object.set_kind(static_cast<proto::TrackableObject::Kind>(vertex.kind));
    if (is_stored && vertex.value.type() == kPackedDoublesType) {
      unpack_doubles(vertex.value.as_string(), *object.mutable_value()->mutable_reals());
    } else if (!vertex.value.is_none()) {
      to_proto(vertex.value, *object.mutable_value());
    }
    if (vertex.tensor != kNoId) object.set_tensor(vertex.tensor);
    if (!vertex.type_name.empty()) object.set_type_name(vertex.type_name);
    for (const Edge& edge : vertex.children) {
      const bool is_annex = graph.vertices[edge.child].is_optional_annex();
      proto::ObjectReference& reference = is_annex ? *object.add_annexes() : *object.add_children();
      reference.set_node_id(edge.child);
      reference.set_local_name(edge.name);
      reference.set_is_integer(edge.is_integer);
    }
  }
  std::map<std::string_view, uint32_t> layouts;
  for (const TensorSpec& spec : graph.tensors) {
    proto::TensorSpec& tensor = *out.add_tensors();
    tensor.set_dtype(static_cast<uint32_t>(spec.dtype));
    if (spec.stored_dtype != spec.dtype)
      tensor.set_stored_dtype(static_cast<uint32_t>(spec.stored_dtype));
    tensor.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
    if (!spec.order.empty()) tensor.set_memory_order(spec.order);
    tensor.set_differed(spec.differed);
    if (spec.layout.empty()) continue;
    const auto [known, is_new] = layouts.try_emplace(spec.layout, layouts.size() + 1);
    if (is_new) out.add_layouts(spec.layout);
    tensor.set_layout(known->second);
  }
}

Graph from_proto(const proto::TrackableObjectGraph& in) {
  expect_sound(!in.nodes().empty(), "the graph has no vertices");
  Graph graph;
  graph.vertices.reserve(in.nodes_size());
  graph.tensors.reserve(in.tensors_size());
  for (const proto::TrackableObject& vertex : in.nodes()) graph.add(vertex_from_proto(vertex, in));
  size_t layout_bytes = 0;
  for (const proto::TensorSpec& tensor : in.tensors()) {
    graph.add_tensor(spec_from_proto(tensor, in));
    layout_bytes += graph.tensors.back().layout.size();
    expect_sound(layout_bytes <= kMaxSectionBytes, "the layouts are too long");
  }
  return graph;
}

std::string encode(const Value& value) {
  Owned<proto::Value> message;
  to_proto(value, *message);
  return message.bytes();
}

std::string encode(const Graph& graph) {
  Owned<proto::TrackableObjectGraph> message;
  to_proto(graph, *message, /*is_stored=*/true);
  return message.bytes();
}

void decode(std::string_view bytes, Value& value) {
  value = from_proto(*Owned<proto::Value>(bytes));
}

void decode(std::string_view bytes, Graph& graph) {
  graph = from_proto(*Owned<proto::TrackableObjectGraph>(bytes));
  for (const Vertex& vertex : graph.vertices) {
    expect_sound(vertex.kind != VertexKind::kPerRank ||
                     (vertex.value.kind() == Value::Kind::kInt && vertex.value.as_int() > 0),
                 "per-rank state has no number of ranks");
  }
}

}  // namespace torchcairn
