// The parts of a TensorFlow checkpoint as plain structs, and their bytes. Decoding throws
// CorruptionError with a message that lacks the file's name.
#pragma once

#include <map>
#include <span>

#include "graph/graph.h"

namespace torchcairn::tf {

constexpr std::string_view kIndexSuffix = ".index";
constexpr std::string_view kGraphKey = "_CHECKPOINTABLE_OBJECT_GRAPH";
constexpr std::string_view kVariableAttribute = "VARIABLE_VALUE";
constexpr int kStringType = 7;
// The length of a slice that takes all of an axis.
constexpr int64_t kWholeAxis = -1;

struct Entry {
  int type = 0;
  Shape shape{};
  uint32_t shard = 0;
  uint64_t offset = 0;
  uint64_t size = 0;
  uint32_t masked_crc = 0;
  std::vector<Box> slices{};  // If there are any, each has the data in an entry of its own.
};

struct Index {
  uint32_t shard_count = 1;
  std::map<std::string, Entry> entries{};
};

Index decode_index(std::string_view file);
std::string encode_index(const Index& index);

// The key of a slice's entry. It starts with a zero byte.
std::string slice_key(std::string_view name, const Box& slice);

std::string index_name(std::string_view prefix);
// What follows the prefix in a data file's name.
std::string data_suffix(uint32_t shard, uint32_t shard_count);

std::optional<DType> dtype_of(int type);
std::optional<int> type_of(DType dtype);

// The elements of a string tensor, checked against the entry.
std::vector<std::string> decode_strings(std::string_view stored, const Entry& entry);
// The stored form of one string. Sets the entry's type, size and checksum.
std::string encode_string(std::string_view text, Entry& entry);

struct Object {
  struct Attribute {
    std::string name;
    std::string key;  // Of its entry.
    std::string variable_name{};
  };
  struct Slot {
    VertexId variable;
    std::string name;
    VertexId vertex;
  };

  std::vector<Edge> children{};
  std::vector<Attribute> attributes{};
  std::vector<Slot> slots{};  // Only read.
};

// There is a root, and every id is that of an object.
std::vector<Object> decode_objects(std::string_view bytes);
std::string encode_objects(std::span<const Object> objects);

}  // namespace torchcairn::tf
