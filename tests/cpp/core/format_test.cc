#include "core/host_state.h"
#include "format/hash.h"
#include "format/little_endian.h"
#include "format/manifest.h"
#include "format/names.h"

namespace torchcairn::test {
namespace {

TEST(Hash, IsXxh3HoweverTheBytesAreCut) {
  EXPECT_EQ(hash_of(""), "\x99\xaa\x06\xd3\x01\x47\x98\xd8\x60\x01\xc3\x24\x46\x8d\x49\x7f");
  std::string data(10'000, '\0');
  std::iota(data.begin(), data.end(), '\0');
  const std::string expected =
      hash_of(data.substr(0, 4096)) + hash_of(data.substr(4096, 4096)) + hash_of(data.substr(8192));
  for (const size_t step : {1, 700, 4096, 10'000}) {
    std::string table;
    ChunkHasher hasher(data.size(), 4096, table);
    for (size_t at = 0; at < data.size(); at += step)
      hasher.update(bytes_of(std::string_view(data).substr(at, step)));
    EXPECT_EQ(table, expected);
  }
  std::string baseline(kHashSize, '\0');
  kBaselineHashKernel.hash(data.data(), data.size(), baseline.data());
  EXPECT_EQ(baseline, hash_of(data));
}

TEST(Names, OnlyTorchcairnsOwnBelongToASave) {
  const std::string id = new_save_id();
  for (const std::string& name : {marker_name(id), assets_name(id), data_file_name(id, 3, 12)})
    EXPECT_EQ(save_id_of(name), id);
  for (const std::string& name : {id, id + ".safetensors", id + "-0-0.safetensors.bak",
                                  std::string("model-0-0.safetensors")}) {
    EXPECT_EQ(save_id_of(name), std::nullopt);
  }
}

class Format : public ::testing::Test {
 protected:
  Format() { numbered_state(7)->save(path_, {.assets = {{"notes", Asset::bytes("hello")}}}); }

  void verify() const { verify_checkpoint(opener_for(path_), {}); }

  // Writes the manifest again with correct checksums.
  void rewrite(const std::function<void(Manifest&)>& change) const {
    ManifestReader reader(Location::resolve(path_));
    Manifest manifest{reader.summary(), reader.graph(), reader.table(), {}};
    for (TensorId tensor = 0; tensor < manifest.graph.tensors.size(); ++tensor) {
      const auto pieces = reader.pieces(tensor);
      manifest.pieces.emplace_back(pieces.begin(), pieces.end());
    }
    change(manifest);
    set_contents(manifest_, encode_manifest(manifest));
  }

  void patch_frame(size_t offset, char byte) const {
    std::string bytes = contents_of(manifest_);
    bytes[offset] = byte;
    const size_t frame = 32 + 32 * read_fixed<uint64_t>(bytes, 24);
    set_contents(manifest_, bytes.replace(frame, kHashSize, hash_of(bytes.substr(0, frame))));
  }

  TempDirectory directory_;
  std::string path_ = directory_ / "checkpoint";
  std::string manifest_ = path_ + "/manifest.pb";
};

TEST_F(Format, EveryFlippedByteAndEveryTruncationIsFound) {
  int files = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path_)) {
    if (entry.is_directory()) continue;
    ++files;
    const std::string sound = contents_of(entry.path());
    for (size_t at = 0; at < sound.size(); ++at) {
      std::string flipped = sound;
      flipped[at] = static_cast<char>(flipped[at] ^ (1 << at % 8));
      for (const std::string& damaged : {flipped, sound.substr(0, at), sound + '\0'}) {
        set_contents(entry.path(), damaged);
        ASSERT_THROW(verify(), CorruptionError) << entry.path() << " at " << at;
      }
    }
    set_contents(entry.path(), sound);
  }
  EXPECT_EQ(files, 3);
  verify();
}

TEST_F(Format, AManifestThatContradictsItselfIsRefused) {
  const std::string sound = contents_of(manifest_);
  const std::vector<std::function<void(Manifest&)>> changes = {
      [](Manifest& m) { m.table.files[0].name = "../secret"; },
      [](Manifest& m) { m.table.assets[0].name = "/etc/passwd"; },
      [](Manifest& m) { m.summary.save_id = ".."; },
      [](Manifest& m) { m.table.files[0].chunk_size = 0; },
      [](Manifest& m) { m.graph.tensors[0].shape = {INT64_MAX, 2}; },
      [](Manifest& m) { m.graph.tensors[0].shape[0] += 1; },
      [](Manifest& m) { m.graph.nodes[0].children[0].child = 99; },
      [](Manifest& m) { m.pieces[0][0].box.origin[0] = INT64_MAX; },
      [](Manifest& m) { m.pieces[0][0].offset = UINT64_MAX - 3; },
      [](Manifest& m) { m.pieces[0][0].first_chunk = 99; },
      [](Manifest& m) { m.pieces[0][0].file = 1; },
      [](Manifest& m) { m.pieces[0].push_back(m.pieces[0][0]); },
      [](Manifest& m) { m.pieces[1].clear(); }};
  for (size_t i = 0; i < changes.size(); ++i) {
    set_contents(manifest_, sound);
    rewrite(changes[i]);
    EXPECT_THROW(verify(), CorruptionError) << "change " << i;
  }
}

TEST_F(Format, ALaterVersionIsReadUnlessItSaysOtherwise) {
  patch_frame(8, 9);
  verify();
  patch_frame(16, 1);
  EXPECT_FAILS(verify(), VersionError, "features");
  patch_frame(12, 9);
  EXPECT_FAILS(verify(), VersionError, "has format version 9, and this torchcairn reads version 1");
}

TEST_F(Format, AReaderThatLosesItsFilesHearsOfTheReplacement) {
  const auto source = open_source(path_);
  numbered_state(8)->save(path_);
  EXPECT_THROW(source->verify({}), ReplacedError);

  int openings = 0;
  verify_checkpoint([&] { return openings++ == 0 ? source : open_source(path_); }, {});
  EXPECT_EQ(openings, 2);
}

}  // namespace
}  // namespace torchcairn::test
