// The parts are a manifest's sections, over the data files of the first format's samples. An input
// that starts with the magic is a whole manifest instead.
#include "core/manifest_frame.h"
#include "format/codec.h"
#include "fuzz/harness.h"
#include "layout/box.h"
#include "run/retention.h"

namespace torchcairn::fuzz {
namespace {

const std::vector<Files>& samples() {
  static const std::vector<Files> all = {sample("format_1/single"), sample("format_1/sharded"),
                                         sample("format_1/run/30")};
  return all;
}

std::string hash_between(std::string_view file, uint64_t begin, uint64_t end) {
  return hash_of(file.substr(std::min<uint64_t>(begin, file.size()), end - begin));
}

// Hashes the chunks that the pieces now mean, and then each file's header and table.
void repair_data_files(std::vector<test::RawSection>& sections, Files& files) {
  Graph graph;
  FileTable table;
  std::vector<Piece> pieces;
  decode(sections[kGraph - 1].bytes, graph);
  decode(sections[kFiles - 1].bytes, table);
  decode(sections[kPieces - 1].bytes, pieces);
  for (const Piece& piece : pieces) {
    if (piece.tensor >= graph.tensors.size() || piece.file >= table.files.size() ||
        !is_valid_shape(piece.box.shape)) {
      continue;
    }
    const DataFile& file = table.files[piece.file];
    std::string& bytes = files[file.name];
    const uint64_t size =
        volume(piece.box.shape) * element_size(graph.tensors[piece.tensor].stored_dtype);
    uint64_t at = file.table_offset + piece.first_chunk * kHashSize;
    for (uint64_t done = 0; done < size && at < bytes.size() && at + kHashSize <= bytes.size();
         done += file.chunk_size, at += kHashSize) {
      const uint64_t end = std::min(done + file.chunk_size, size);
      bytes.replace(at, kHashSize, hash_between(bytes, piece.offset + done, piece.offset + end));
    }
  }
  for (DataFile& file : table.files) {
    file.header_hash = hash_between(files[file.name], 0, file.header_size);
    file.table_hash = hash_between(files[file.name], file.table_offset, file.size);
  }
  sections[kFiles - 1].bytes = encode(table);
}

bool run(std::string_view input) {
  Files files;
  for (const Files& some : samples()) files.insert(some.begin(), some.end());
  if (input.starts_with("\211CAIRN")) {
    files["manifest.pb"] = test::with_sound_frame(std::string(input));
  } else {
    std::vector<test::RawSection> sections;
    for (std::string& part : split_parts(input, kPieces)) {
      const auto number = static_cast<uint32_t>(sections.size() + 1);
      const uint32_t kind = std::min<uint32_t>(number, kPieces);
      sections.push_back({kind, std::move(part), number - kind});
    }
    succeeds([&] { repair_data_files(sections, files); });
    files["manifest.pb"] = test::framed(sections);
  }
  bool sound = false;
  with_directory(files, [&](const std::string& path) {
    sound = read_in_all_ways(path);
    try {
      const History history = History::scan(Location::resolve(path).parent().value());
      expired_steps(history, {.keep_period = 2, .keep_best = 1, .metric = "loss"});
    } catch (const VersionError&) {
      sound = false;  // A scan passes over a damaged step, but not over one of a later release.
    }
  });
  return sound;
}

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  for (const Files& files : samples()) {
    std::vector<std::string> parts;
    for (const test::RawSection& section : test::sections_of(files.at("manifest.pb")))
      parts.push_back(section.bytes);
    inputs.push_back(join_parts(parts));
  }
  inputs.push_back(samples().back().at("manifest.pb"));
  return inputs;
}

}  // namespace

const Target kManifest = {run, seeds};

}  // namespace torchcairn::fuzz
