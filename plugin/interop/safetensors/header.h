// The JSON of safetensors as plain structs: a file's header, and the index of a directory's shards.
// Decoding throws CorruptionError with a message that lacks the file's name.
#pragma once

#include <map>
#include <optional>

#include "storage/location.h"
#include "torchcairn/dtype.h"
#include "torchcairn/layout.h"

namespace torchcairn::safetensors {

constexpr std::string_view kSuffix = ".safetensors";
constexpr std::string_view kIndexSuffix = ".safetensors.index.json";
// The metadata entry that holds a JSON object from names left out to the names they are tied to.
constexpr std::string_view kTiesEntry = "torchcairn.tied";

using Names = std::map<std::string, std::string>;

struct Entry {
  std::string name;
  std::string type;
  Shape shape;     // Counts float4 elements singly, where PyTorch counts pairs.
  uint64_t begin;  // From the end of the header.
  uint64_t end;
  std::optional<Shape> origin{};  // In the whole tensor, if torch.distributed.checkpoint says so.
};

struct Header {
  std::vector<Entry> entries{};  // In the order of their data.
  Names metadata{};
  Names ties{};
};

// The entries must fill the `data_size` bytes that follow the header.
Header decode_header(std::string_view text, uint64_t data_size);
// Gives each tensor's shard. Its errors do name the file.
Names read_index(const Location& index);

std::optional<DType> dtype_of(std::string_view type);

}  // namespace torchcairn::safetensors
