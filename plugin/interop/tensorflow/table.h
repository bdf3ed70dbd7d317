// The sorted table of LevelDB, which is the index file of a TensorFlow checkpoint.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace torchcairn {

using Table = std::map<std::string, std::string>;

// Whether a file that ends with these bytes is a table.
bool ends_like_table(std::string_view bytes);

// Checks every block. Throws CorruptionError with a message that lacks the file's name.
Table decode_table(std::string_view file);
std::string encode_table(const Table& table);

// Varints as in Protobuf. Taking one consumes it, and throws CorruptionError if there is none.
uint64_t take_varint(std::string_view& bytes);
void append_varint(std::string& out, uint64_t number);

// Consumes `size` bytes. Throws CorruptionError if there are fewer.
std::string_view take_bytes(std::string_view& bytes, uint64_t size);

}  // namespace torchcairn
