// The parts are an object graph, which may be empty, and then a key, an entry and its data for each
// item of the index. An input of one part is a block of the index, followed by its type.
#include "base/text.h"
#include "format/little_endian.h"
#include "fuzz/harness.h"
#include "interop/table_around.h"
#include "interop/tensorflow/bundle.h"
#include "interop/tensorflow/crc32c.h"
#include "layout/box.h"

namespace torchcairn::fuzz {
namespace {

// That of strings covers their lengths as 32-bit numbers.
uint32_t checksum_of(const tf::Entry& entry, std::string_view data) {
  std::string lengths;
  for (int64_t i = 0; entry.type == tf::kStringType && i < volume(entry.shape); ++i)
    append_fixed(lengths, static_cast<uint32_t>(take_varint(data)));
  return masked(extend_crc32c(extend_crc32c(0, bytes_of(lengths)), bytes_of(data)));
}

// Of a field that stands twice the last counts. So these follow the input's, which can still undo
// them by ending in the middle of a field.
void add_entry(Table& table, const std::string& key, std::string entry, const std::string& data,
               std::string& file) {
  entry.append("\x18\0\x20", 3);
  append_varint(entry, file.size());
  entry += '\x28';
  append_varint(entry, data.size());
  succeeds([&] {
    const tf::Index index = tf::decode_index(encode_table({{"", "\x08\x01"}, {"x", entry}}));
    const uint32_t checksum = checksum_of(index.entries.at("x"), data);
    append_fixed(entry += '\x35', checksum);
  });
  table[key] = entry;
  file += data;
}

bool run(std::string_view input) {
  const std::vector<std::string> parts = split_parts(input, 1);
  Table table = {{"", "\x08\x01"}};
  std::string data;
  if (!parts[0].empty()) {
    tf::Entry graph;
    add_entry(table, std::string(tf::kGraphKey), "\x08\x07", tf::encode_string(parts[0], graph),
              data);
  }
  for (size_t i = 1; i + 2 < parts.size(); i += 3)
    add_entry(table, parts[i], parts[i + 1], parts[i + 2], data);
  const std::string index =
      parts.size() > 1 || input.empty()
          ? encode_table(table)
          : test::table_around(parts[0].substr(0, input.size() - 1), input.back());
  bool sound = false;
  with_directory({{"c.index", index}, {"c.data-00000-of-00001", data}},
                 [&](const std::string& path) { sound = read_in_all_ways(path + "/c"); });
  return sound;
}

std::string seed_from(const std::string& directory, const std::string& prefix) {
  Files files = sample(directory);
  const tf::Index index = tf::decode_index(files[prefix + ".index"]);
  std::vector<std::string> parts(1);
  for (const auto& [key, bytes] : decode_table(files[prefix + ".index"])) {
    if (key.empty()) continue;
    const tf::Entry& entry = index.entries.at(key);
    const std::string data = files[prefix + tf::data_suffix(entry.shard, index.shard_count)].substr(
        entry.offset, entry.size);
    if (key == tf::kGraphKey) {
      parts[0] = tf::decode_strings(data, entry)[0];
    } else {
      parts.insert(parts.end(), {key, bytes, data});
    }
  }
  return join_parts(parts);
}

std::vector<std::string> seeds() {
  const std::string header_block("\0\0\2\x08\1\0\0\0\0\1\0\0\0", 13);
  return {seed_from("tf_objects", "ckpt-1"), seed_from("tf_slices", "model"),
          seed_from("tf_saved_model/variables", "variables"), header_block + '\0',
          "\x0d\x30" + header_block + '\1'};
}

}  // namespace

const Target kTensorFlow = {run, seeds};

}  // namespace torchcairn::fuzz
