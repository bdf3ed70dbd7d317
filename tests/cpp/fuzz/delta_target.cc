// The parts are the data of a step's delta file, and then its manifest's sections. The step rests
// on two others of the stored samples.
#include "core/manifest_frame.h"
#include "format/codec.h"
#include "format/manifest.h"
#include "fuzz/harness.h"

namespace torchcairn::fuzz {
namespace {

constexpr std::string_view kStep = "4/";

const Files& sample_run() {
  static const Files files = sample("deltas/run");
  return files;
}

std::vector<test::RawSection> sample_sections() {
  return test::sections_of(sample_run().at(std::string(kStep) + "manifest.pb"));
}

// Gives the one data file this data, with the hashes that go with it.
void put_data(const std::string& data, test::RawSection& section, Files& files) {
  FileTable table;
  decode(section.bytes, table);
  for (DataFile& file : table.files) {
    std::string& bytes = files[std::string(kStep) + file.name];
    bytes.resize(std::min<uint64_t>(file.header_size, 4096));
    std::string hashes;
    ChunkHasher(data.size(), file.chunk_size, hashes).update(bytes_of(data));
    file.table_offset = bytes.append(data).size();
    file.size = bytes.append(hashes).size();
    file.table_hash = hash_of(hashes);
  }
  section.bytes = encode(table);
}

bool run(std::string_view input) {
  const std::vector<std::string> parts = split_parts(input, 1 + kPieces);
  std::vector<test::RawSection> sections = sample_sections();
  for (size_t i = 0; i < sections.size(); ++i) sections[i].bytes = parts[1 + i];
  Files files = sample_run();
  succeeds([&] { put_data(parts[0], sections[kFiles - 1], files); });
  files[std::string(kStep) + "manifest.pb"] = test::framed(sections);
  bool sound = false;
  with_directory(files, [&](const std::string& path) { sound = read_in_all_ways(path + "/4"); });
  return sound;
}

std::vector<std::string> seeds() {
  const std::vector<test::RawSection> sections = sample_sections();
  FileTable table;
  decode(sections[kFiles - 1].bytes, table);
  const DataFile& file = table.files.at(0);
  const std::string& bytes = sample_run().at(std::string(kStep) + file.name);
  std::vector parts = {bytes.substr(file.header_size, file.table_offset - file.header_size)};
  for (const test::RawSection& section : sections) parts.push_back(section.bytes);
  return {join_parts(parts)};
}

}  // namespace

const Target kDelta = {run, seeds};

}  // namespace torchcairn::fuzz
