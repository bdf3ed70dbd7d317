// The first part is a whole file. If it is empty, the others are names and contents in turn, which
// are packed with the right checksums.
#include <zlib.h>

#include <ranges>

#include "base/text.h"
#include "format/little_endian.h"
#include "fuzz/harness.h"
#include "interop/archives/archive.h"
#include "storage/location.h"

namespace torchcairn::fuzz {
namespace {

std::string packed(const std::vector<std::string>& parts) {
  std::string records;
  std::string entries;
  for (size_t i = 1; i + 1 < parts.size(); i += 2) {
    const std::string name = (parts[i].ends_with(".npy") ? "" : "a/") + parts[i];
    const std::string& contents = parts[i + 1];
    std::string fields(10, '\0');
    append_fixed<uint32_t>(
        fields, crc32_z(0, reinterpret_cast<const Bytef*>(contents.data()), contents.size()));
    append_fixed<uint32_t>(fields, contents.size());
    append_fixed<uint32_t>(fields, contents.size());
    append_fixed<uint32_t>(fields, name.size());  // With an empty extra field.
    entries.append("PK\1\2").append(2, '\0').append(fields).append(10, '\0');
    append_fixed<uint32_t>(entries, records.size());
    entries += name;
    records.append("PK\3\4").append(fields).append(name).append(contents);
  }
  std::string end = std::string("PK\5\6").append(6, '\0');
  append_fixed<uint16_t>(end, (parts.size() - 1) / 2);
  append_fixed<uint32_t>(end, entries.size());
  append_fixed<uint32_t>(end, records.size());
  return records + entries + end.append(2, '\0');
}

bool run(std::string_view input) {
  const std::vector<std::string> parts = split_parts(input, 1);
  bool sound = false;
  with_directory({{"a.pt", parts[0].empty() ? packed(parts) : parts[0]}},
                 [&](const std::string& path) { sound = read_in_all_ways(path + "/a.pt"); });
  return sound;
}

// The first part is the metadata. The others are the ranks' files.
bool run_distributed(std::string_view input) {
  const std::vector<std::string> parts = split_parts(input, 1);
  Files files = {{".metadata", parts[0]}};
  for (size_t i = 1; i < parts.size(); ++i) files[formatted("__{}_0.distcp", i - 1)] = parts[i];
  bool sound = false;
  with_directory(files, [&](const std::string& path) { sound = read_in_all_ways(path); });
  return sound;
}

// The parts are the pickles of a sample's files, which are packed again with their other records.
constexpr auto kSetsOfRanks =
    std::to_array<const char*>({"zero/2/step", "zero/3/step", "zero/verl"});

const std::vector<std::pair<std::string, std::vector<std::string>>>& files_of_set(size_t number) {
  static std::map<size_t, std::vector<std::pair<std::string, std::vector<std::string>>>> known;
  const auto [files, is_new] = known.try_emplace(number);
  for (const auto& [name, contents] : is_new ? sample(kSetsOfRanks.at(number)) : Files()) {
    FileSet set({});
    const Location file =
        Location::resolve(formatted(SAMPLES "/{}/{}", kSetsOfRanks.at(number), name));
    auto archive = archives::Archive::in(set, set.add(file));
    std::vector<std::string> parts = {"", "data.pkl", archive.read("data.pkl")};
    for (const std::string& own : archive.names_after("data/"))
      parts.insert(parts.end(), {"data/" + own, archive.read("data/" + own)});
    files->second.emplace_back(name, std::move(parts));
  }
  return files->second;
}

bool run_ranks(std::string_view input) {
  const std::vector<std::string> pickles = split_parts(input, 1);
  Files files;
  size_t next = 1;
  for (auto [name, parts] : files_of_set(pickles[0].size() % kSetsOfRanks.size())) {
    if (next < pickles.size()) parts[2] = pickles[next++];
    files[name] = packed(parts);
  }
  bool sound = false;
  with_directory(files, [&](const std::string& path) { sound = read_in_all_ways(path); });
  return sound;
}

std::vector<std::string> seeds_of_ranks() {
  std::vector<std::string> all;
  for (size_t number = 0; number < kSetsOfRanks.size(); ++number) {
    std::vector<std::string> pickles = {std::string(number, 'x')};
    for (const auto& [name, parts] : files_of_set(number)) pickles.push_back(parts[2]);
    all.push_back(join_parts(pickles));
  }
  return all;
}

std::string unpacked(const std::string& sample) {
  FileSet files({});
  auto archive = archives::Archive::in(files, files.add(Location::resolve(SAMPLES "/" + sample)));
  std::vector<std::string> parts = {""};
  for (const std::string& name : archive.names_after("")) {
    if (!name.ends_with(".debug_pkl")) parts.insert(parts.end(), {name, archive.read(name)});
  }
  return join_parts(parts);
}

std::vector<std::string> seeds() {
  const std::string weights =
      R"({"config":{"a.weight":{"path_name":"weight_0","use_pickle":false,"tensor_meta":{)"
      R"("dtype":3,"sizes":[{"as_int":2},{"as_int":2}],"strides":[{"as_int":1},{"as_int":2}],)"
      R"("storage_offset":{"as_int":1},"layout":7}},"b":{"use_pickle":true}}})";
  const std::string exported =
      join_parts({"", "archive_version", "0", "data/weights/weight_0", "0123456789",
                  "data/weights/m_weights_config.json", weights,
                  "data/constants/m_constants_config.json", R"({"config":{"mask":{}}})"});
  return {unpacked("libtorch/nest.pt"), unpacked("libtorch/tensors.pt"),
          sample("libtorch")["tensors.pt"], exported};
}

std::vector<std::string> pickled_seeds() {
  Files whole = sample("pickled");
  return {unpacked("pickled/protocol_2.pt"), unpacked("pickled/protocol_5.pt"),
          unpacked("pickled/arrays.npz"), whole["before_zip.pt"], whole["arrays.npz"]};
}

std::vector<std::string> distributed_seeds() {
  std::vector<std::string> all;
  for (const char* name : {"dcp", "pickled/dcp_safetensors", "pickled/dcp_zstd"}) {
    const Files files = sample(name);
    const auto contents = std::views::values(files);
    all.push_back(join_parts({contents.begin(), contents.end()}));
  }
  return all;
}

}  // namespace

const Target kLibTorch = {run, seeds};
const Target kPickled = {run, pickled_seeds};
const Target kDistributed = {run_distributed, distributed_seeds};
const Target kRanks = {run_ranks, seeds_of_ranks};

}  // namespace torchcairn::fuzz
