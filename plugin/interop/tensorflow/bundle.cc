#include "interop/tensorflow/bundle.h"

#include <algorithm>
#include <array>

#include "base/limits.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "format/message_limits.h"
#include "interop/file_source.h"
#include "interop/tensorflow/crc32c.h"
#include "interop/tensorflow/table.h"
#include "layout/box.h"
#include "torchcairn/errors.h"
#include "torchcairn/tf_bundle.pb.h"

namespace torchcairn::tf {
namespace {

constexpr int kBundleVersion = 1;

// The quantized types come last. They are read as their integers.
constexpr auto kTypes = std::to_array<std::pair<int, DType>>({
    {1, DType::kFloat32},         {2, DType::kFloat64},       {3, DType::kInt32},
    {4, DType::kUInt8},           {5, DType::kInt16},         {6, DType::kInt8},
    {8, DType::kComplex64},       {9, DType::kInt64},         {10, DType::kBool},
    {14, DType::kBFloat16},       {17, DType::kUInt16},       {18, DType::kComplex128},
    {19, DType::kFloat16},        {22, DType::kUInt32},       {23, DType::kUInt64},
    {24, DType::kFloat8E5M2},     {25, DType::kFloat8E4M3FN}, {26, DType::kFloat8E4M3FNUZ},
    {28, DType::kFloat8E5M2FNUZ}, {11, DType::kInt8},         {12, DType::kUInt8},
    {13, DType::kInt32},          {15, DType::kInt16},        {16, DType::kUInt16},
});

struct BundleOutlines {
  using Stored = proto::tf::Entry;
  const MessageShape flat{};
  const MessageShape version{{{proto::tf::Header::Version::kBadConsumersFieldNumber, nullptr}}};
  const MessageShape header{{{proto::tf::Header::kVersionFieldNumber, &version}}};
  const MessageShape shape{
      {{Stored::Shape::kDimensionsFieldNumber, &flat, kMaxTensorRank, "dimensions"}}};
  const MessageShape slice{
      {{Stored::Slice::kExtentsFieldNumber, &flat, kMaxTensorRank, "dimensions"}}};
  const MessageShape entry{{{Stored::kShapeFieldNumber, &shape},
                            {Stored::kSlicesFieldNumber, &slice, kMaxPiecesPerTensor, "slices"}}};
  const MessageShape object{{{proto::tf::Object::kChildrenFieldNumber, &flat},
                             {proto::tf::Object::kAttributesFieldNumber, &flat},
                             {proto::tf::Object::kSlotsFieldNumber, &flat}}};
  const MessageShape graph{
      {{proto::tf::ObjectGraph::kNodesFieldNumber, &object, kMaxVertices, "objects"}}};
};

const BundleOutlines& outlines() {
  static const auto* all = new BundleOutlines();
  return *all;
}

template <typename Message>
Message parse(std::string_view bytes, const MessageShape& outline, std::string_view what) {
  try {
    check_message_limits(bytes, outline);
  } catch (const CorruptionError& error) {
    throw CorruptionError(formatted("{} is malformed: {}", what, error.message()));
  }
  Message message;
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())))
    throw CorruptionError(formatted("{} is malformed", what));
  return message;
}

uint32_t decode_shard_count(const Table& table) {
  if (!table.contains("")) throw CorruptionError("it has no header");
  const auto header = parse<proto::tf::Header>(table.at(""), outlines().header, "its header");
  if (header.version().min_consumer() > kBundleVersion ||
      std::ranges::count(header.version().bad_consumers(), kBundleVersion) > 0) {
    throw VersionError("it is of a newer version of the format. Upgrade torchcairn");
  }
  if (header.big_endian()) throw UnsupportedError("it was written on a big-endian machine");
  if (header.num_shards() < 0) throw CorruptionError("its header is malformed");
  return header.num_shards();
}

Entry decode_entry(const std::string& key, std::string_view bytes, uint32_t shard_count) {
  const auto in = parse<proto::tf::Entry>(bytes, outlines().entry, "the entry " + quote(key));
  Entry entry{.type = in.dtype(),
              .shard = static_cast<uint32_t>(in.shard()),
              .offset = static_cast<uint64_t>(in.offset()),
              .size = static_cast<uint64_t>(in.size()),
              .masked_crc = in.masked_crc()};
  for (const auto& dimension : in.shape().dimensions()) entry.shape.push_back(dimension.size());
  bool is_sound = is_storable(entry.shape, element_size(DType::kComplex128)) && in.offset() >= 0 &&
                  in.size() >= 0 && (entry.shard < shard_count || !in.slices().empty());
  for (const auto& slice : in.slices()) {
    Box& box = entry.slices.emplace_back();
    for (const auto& extent : slice.extents()) {
      box.origin.push_back(extent.start());
      box.shape.push_back(extent.has_length() ? extent.length() : kWholeAxis);
    }
    is_sound &= box.shape.size() == entry.shape.size();
  }
  if (!is_sound) throw CorruptionError(formatted("the entry {} is malformed", quote(key)));
  return entry;
}

std::string encode_entry(const Entry& entry) {
  proto::tf::Entry out;
  out.set_dtype(entry.type);
  auto& shape = *out.mutable_shape();
  for (const int64_t size : entry.shape) shape.add_dimensions()->set_size(size);
  out.set_shard(static_cast<int32_t>(entry.shard));
  out.set_offset(static_cast<int64_t>(entry.offset));
  out.set_size(static_cast<int64_t>(entry.size));
  out.set_masked_crc(entry.masked_crc);
  return out.SerializeAsString();
}

// TensorFlow's OrderedCode for a signed number, which sorts as the numbers do. It is the fewest
// big-endian bytes, n, whose top n bits only repeat the sign. Those bits are inverted to store n.
void append_ordered(std::string& out, int64_t number) {
  const int64_t magnitude = number < 0 ? ~number : number;
  unsigned count = 1;
  while (count < 10 && magnitude >> (7 * count - 1) != 0) ++count;
  for (unsigned i = 0; i < count; ++i) {
    const unsigned flipped = std::min(count - std::min(count, 8 * i), 8U);
    const int64_t byte = number >> std::min(8 * (count - 1 - i), 63U);
    out += static_cast<char>(static_cast<uint64_t>(byte) ^ (0xFF00U >> flipped));
  }
}

uint32_t extend_by_length(uint32_t crc, uint64_t length) {
  return extend_crc32c(crc, std::as_bytes(std::span(&length, 1)).first(sizeof(uint32_t)));
}

}  // namespace

Index decode_index(std::string_view file) {
  const Table table = decode_table(file);
  Index index{decode_shard_count(table)};
  for (const auto& [key, bytes] : table) {
    if (key.empty()) continue;
    index.entries.emplace_hint(index.entries.end(), key,
                               decode_entry(key, bytes, index.shard_count));
  }
  return index;
}

std::string encode_index(const Index& index) {
  proto::tf::Header header;
  header.set_num_shards(static_cast<int32_t>(index.shard_count));
  header.mutable_version()->set_producer(kBundleVersion);
  Table table = {{"", header.SerializeAsString()}};
  for (const auto& [key, entry] : index.entries) table[key] = encode_entry(entry);
  return encode_table(table);
}

std::string slice_key(std::string_view name, const Box& slice) {
  std::string key(1, '\0');
  for (const char byte : name) {
    key += byte;
    if (byte == '\0' || byte == '\xFF') key += static_cast<char>(~byte);
  }
  key += {'\0', '\1', static_cast<char>(slice.shape.empty() ? 0 : 1)};
  if (!slice.shape.empty()) key += static_cast<char>(slice.shape.size());
  for (size_t axis = 0; axis < slice.shape.size(); ++axis) {
    append_ordered(key, slice.origin[axis]);
    append_ordered(key, slice.shape[axis]);
  }
  return key;
}

std::string index_name(std::string_view prefix) { return std::string(prefix).append(kIndexSuffix); }

std::string data_suffix(uint32_t shard, uint32_t shard_count) {
  return ".data" + shard_suffix(shard, shard_count);
}

std::optional<DType> dtype_of(int type) {
  const auto* found = std::ranges::find(kTypes, type, &std::pair<int, DType>::first);
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

std::optional<int> type_of(DType dtype) {
  const auto* found = std::ranges::find(kTypes, dtype, &std::pair<int, DType>::second);
  return found == kTypes.end() ? std::nullopt : std::optional(found->first);
}

std::vector<std::string> decode_strings(std::string_view stored, const Entry& entry) {
  std::vector<uint64_t> lengths;
  uint32_t crc = 0;
  while (std::ssize(lengths) < volume(entry.shape))
    crc = extend_by_length(crc, lengths.emplace_back(take_varint(stored)));
  if (masked(extend_crc32c(crc, bytes_of(stored))) != entry.masked_crc)
    throw CorruptionError("it fails its checksum");
  take_bytes(stored, sizeof crc);
  std::vector<std::string> strings;
  for (const uint64_t length : lengths) strings.emplace_back(take_bytes(stored, length));
  return strings;
}

std::string encode_string(std::string_view text, Entry& entry) {
  if (text.size() > kMaxSectionBytes)
    throw UnsupportedError(
        formatted("a string or graph is longer than {}", size_text(kMaxSectionBytes)));
  const uint32_t length_crc = extend_by_length(0, text.size());
  std::string rest;
  append_fixed(rest, masked(length_crc));
  rest += text;
  std::string stored;
  append_varint(stored, text.size());
  entry.type = kStringType;
  entry.size = stored.size() + rest.size();
  entry.masked_crc = masked(extend_crc32c(length_crc, bytes_of(rest)));
  return stored + rest;
}

std::vector<Object> decode_objects(std::string_view bytes) {
  const auto graph = parse<proto::tf::ObjectGraph>(bytes, outlines().graph, "its object graph");
  const auto checked = [&](int32_t id) {
    if (id < 0 || id >= graph.nodes_size())
      throw CorruptionError("its object graph refers to an object that it lacks");
    return static_cast<VertexId>(id);
  };
  checked(kRoot);
  std::vector<Object> objects;
  for (const proto::tf::Object& in : graph.nodes()) {
    Object& object = objects.emplace_back();
    for (const auto& child : in.children())
      object.children.push_back({child.name(), checked(child.node())});
    for (const auto& attribute : in.attributes())
      object.attributes.push_back({attribute.name(), attribute.checkpoint_key()});
    for (const auto& slot : in.slots())
      object.slots.push_back({checked(slot.variable()), slot.name(), checked(slot.node())});
  }
  return objects;
}

std::string encode_objects(std::span<const Object> objects) {
  proto::tf::ObjectGraph graph;
  for (const Object& object : objects) {
    proto::tf::Object& out = *graph.add_nodes();
    for (const Edge& edge : object.children) {
      auto& child = *out.add_children();
      child.set_node(static_cast<int32_t>(edge.child));
      child.set_name(edge.name);
    }
    for (const Object::Attribute& attribute : object.attributes) {
      auto& written = *out.add_attributes();
      written.set_name(attribute.name);
      written.set_variable_name(attribute.variable_name);
      written.set_checkpoint_key(attribute.key);
    }
    out.mutable_has_values()->set_value(!object.children.empty() || !object.attributes.empty());
  }
  return graph.SerializeAsString();
}

}  // namespace torchcairn::tf
