#include "interop/tensorflow/table.h"

#include <snappy.h>

#include <algorithm>
#include <vector>

#include "base/limits.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "interop/tensorflow/crc32c.h"
#include "storage/location.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr uint64_t kTableMagic = 0xDB4775248B80FB57;
constexpr size_t kFooterSize = 48;
constexpr size_t kTableBlockSize = 256 * kKiB;
constexpr size_t kDataRestartInterval = 16;
constexpr char kPlain = 0;
constexpr char kSnappy = 1;

class TableReader {
 public:
  explicit TableReader(std::string_view file) : file_(file) {}

  Table run() {
    if (file_.size() < kFooterSize || !ends_like_table(file_))
      throw CorruptionError("it is cut short, or is no TensorFlow index");
    std::string_view handles = file_.substr(file_.size() - kFooterSize);
    take_block(handles);  // Of metadata, which is always empty.
    Table index;
    add_entries(take_block(handles), index);
    Table table;
    for (const auto& [last_key, handle] : index) {
      std::string_view rest = handle;
      add_entries(take_block(rest), table);
    }
    return table;
  }

 private:
  // Compression and shared prefixes could make a small file stand for any amount.
  void spend(uint64_t bytes) {
    spent_ += bytes;
    if (spent_ > kMaxSectionBytes) throw CorruptionError("it unpacks to an absurd size");
  }

  // Consumes a handle, which is an offset and a size, and returns that block's contents.
  std::string take_block(std::string_view& handle) {
    std::string_view rest = file_;
    take_bytes(rest, take_varint(handle));
    const std::string_view stored = take_bytes(rest, take_varint(handle));
    const std::string_view type = take_bytes(rest, 1);
    spend(stored.size());
    const uint32_t crc = extend_crc32c(extend_crc32c(0, bytes_of(stored)), bytes_of(type));
    if (masked(crc) != read_fixed<uint32_t>(take_bytes(rest, sizeof crc), 0))
      throw CorruptionError("a block fails its checksum");
    if (type[0] == kPlain) return std::string(stored);

    size_t size = 0;
    std::string block;
    if (type[0] == kSnappy && snappy::GetUncompressedLength(stored.data(), stored.size(), &size)) {
      spend(size);
      if (snappy::Uncompress(stored.data(), stored.size(), &block)) return block;
    }
    throw CorruptionError("a block cannot be decompressed");
  }

  void add_entries(std::string_view block, Table& table) {
    constexpr size_t kField = sizeof(uint32_t);
    const uint64_t restarts =
        block.size() < kField ? 0 : read_fixed<uint32_t>(block, block.size() - kField);
    if ((restarts + 1) * kField > block.size()) throw CorruptionError("a block is malformed");
    block.remove_suffix((restarts + 1) * kField);
    for (std::string key; !block.empty();) {
      const uint64_t shared = take_varint(block);
      const uint64_t fresh = take_varint(block);
      const uint64_t value_size = take_varint(block);
      if (shared > key.size()) throw CorruptionError("a key is malformed");
      key.resize(shared);
      key += take_bytes(block, fresh);
      spend(key.size() + sizeof(Table::value_type));
      if (!table.empty() && key <= table.rbegin()->first)
        throw CorruptionError(quote(key) + " is out of order");
      table.emplace_hint(table.end(), key, take_bytes(block, value_size));
    }
  }

  std::string_view file_;
  uint64_t spent_ = 0;
};

class BlockBuilder {
 public:
  explicit BlockBuilder(size_t restart_interval) : restart_interval_(restart_interval) {}

  size_t size() const { return bytes_.size(); }

  void add(std::string_view key, std::string_view value) {
    size_t shared = std::ranges::mismatch(key, last_key_).in1 - key.begin();
    if (count_ > 0 && count_ % restart_interval_ == 0) {
      restarts_.push_back(static_cast<uint32_t>(bytes_.size()));
      shared = 0;
    }
    for (const size_t number : {shared, key.size() - shared, value.size()})
      append_varint(bytes_, number);
    bytes_.append(key.substr(shared)).append(value);
    last_key_ = key;
    ++count_;
  }

  // Appends the block to `file`, starts afresh, and returns the block's handle.
  std::string finish(std::string& file) {
    for (const uint32_t restart : restarts_) append_fixed(bytes_, restart);
    append_fixed(bytes_, static_cast<uint32_t>(restarts_.size()));
    std::string handle;
    append_varint(handle, file.size());
    append_varint(handle, bytes_.size());
    bytes_ += kPlain;
    file += bytes_;
    append_fixed(file, masked(extend_crc32c(0, bytes_of(bytes_))));
    *this = BlockBuilder(restart_interval_);
    return handle;
  }

 private:
  size_t restart_interval_;
  std::string bytes_;
  std::string last_key_;
  std::vector<uint32_t> restarts_ = {0};
  size_t count_ = 0;
};

}  // namespace

bool ends_like_table(std::string_view bytes) {
  return bytes.size() >= sizeof kTableMagic &&
         read_fixed<uint64_t>(bytes, bytes.size() - sizeof kTableMagic) == kTableMagic;
}

Table decode_table(std::string_view file) { return TableReader(file).run(); }

std::string encode_table(const Table& table) {
  std::string file;
  BlockBuilder data(kDataRestartInterval);
  BlockBuilder index(1);
  for (const auto& [key, value] : table) {
    data.add(key, value);
    if (data.size() >= kTableBlockSize || key == table.rbegin()->first)
      index.add(key, data.finish(file));
  }
  std::string footer = BlockBuilder(1).finish(file);
  footer += index.finish(file);
  footer.resize(kFooterSize - sizeof kTableMagic);
  append_fixed(footer, kTableMagic);
  return file + footer;
}

uint64_t take_varint(std::string_view& bytes) {
  uint64_t number = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(take_bytes(bytes, 1)[0]);
    number |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return number;
  }
  throw CorruptionError("a number is malformed");
}

void append_varint(std::string& out, uint64_t number) {
  for (; number >= 0x80; number >>= 7U) out += static_cast<char>(number | 0x80U);
  out += static_cast<char>(number);
}

std::string_view take_bytes(std::string_view& bytes, uint64_t size) {
  if (size > bytes.size()) throw CorruptionError("a length reaches past the end");
  const std::string_view taken = bytes.substr(0, size);
  bytes.remove_prefix(size);
  return taken;
}

}  // namespace torchcairn
