// The parts are an index, which may be empty, and then a header and the data for each shard. The
// format has no checksums, so only the header's length is repaired.
#include "base/text.h"
#include "format/little_endian.h"
#include "fuzz/harness.h"
#include "interop/file_source.h"

namespace torchcairn::fuzz {
namespace {

constexpr const char* kIndex = "model.safetensors.index.json";

std::string shard_name(size_t number) {
  return formatted("model{}.safetensors", shard_suffix(number, 2));
}

bool run(std::string_view input) {
  const std::vector<std::string> parts = split_parts(input, 5);
  Files files = {{kIndex, parts[0]}};
  for (const size_t shard : {1, 2}) {
    const std::string& header = parts[2 * shard - 1];
    std::string& file = files[shard_name(shard)];
    if (!header.empty()) append_fixed<uint64_t>(file, header.size());
    file += header + parts[2 * shard];
  }
  bool sound = false;
  with_directory(files, [&](const std::string& path) {
    sound = read_in_all_ways(parts[0].empty() ? formatted("{}/{}", path, shard_name(1)) : path);
  });
  return sound;
}

std::vector<std::string> seeds() {
  Files files = sample("gpt2");
  std::vector<std::string> parts = {files[kIndex]};
  for (const size_t shard : {1, 2}) {
    const std::string& file = files[shard_name(shard)];
    parts.push_back(file.substr(8, read_fixed<uint64_t>(file, 0)));
    parts.push_back(file.substr(8 + parts.back().size()));
  }
  const std::string tied = R"({"__metadata__":{"torchcairn.tied":"{\"b\":\"a\"}"},)"
                           R"("a":{"dtype":"F4","shape":[2,4],"data_offsets":[0,4]},)"
                           R"("c":{"dtype":"BF16","shape":[0,3],"data_offsets":[4,4]}})";
  const std::string small = R"({"a":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}})";
  return {
      join_parts(parts), join_parts({"", tied, "1234"}), join_parts({"", "", files[shard_name(2)]}),
      join_parts({formatted(R"({{"weight_map":{{"a":"{}"}}}})", shard_name(1)), small, "1234"})};
}

}  // namespace

const Target kSafetensors = {run, seeds};

}  // namespace torchcairn::fuzz
