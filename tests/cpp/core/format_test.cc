#include "core/saved_checkpoint.h"
#include "format/commit.h"
#include "format/names.h"
#include "format/removal.h"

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

class Format : public SavedCheckpoint {};

TEST_F(Format, AManifestThatContradictsItselfIsRefused) {
  const std::string sound = contents_of(manifest_);
  const std::vector<std::function<void(Manifest&)>> changes = {
      [](Manifest& m) { m.summary.save_id = ".."; },
      [](Manifest& m) { m.table.files[0].chunk_size = 0; },
      [](Manifest& m) { m.graph.tensors[0].shape = {INT64_MAX, 2}; },
      [](Manifest& m) { m.graph.tensors[0].shape[0] += 1; },
      [](Manifest& m) { m.graph.vertices[0].children[0].child = 99; },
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

TEST_F(Format, NoNameLeadsOutOfTheDirectory) {
  // Sound copies lie outside, so that only the name can be the reason for a refusal.
  const Manifest sound = manifest();
  const std::string data = directory_ / "data";
  const std::string notes = directory_ / "notes";
  std::filesystem::copy(path_ + "/" + sound.table.files[0].name, data);
  set_contents(notes, "hello");
  const std::vector<std::function<void(Manifest&)>> changes = {
      [](Manifest& m) { m.table.files[0].name = "../data"; },
      [&](Manifest& m) { m.table.files[0].name = data; },
      [](Manifest& m) { m.table.assets[0].name = "../../notes"; },
      [&](Manifest& m) { m.table.assets[0].name = notes; }};
  for (const auto& change : changes) {
    for (const bool replaces : {true, false}) {
      save(path_, 7);
      rewrite(change);
      EXPECT_FAILS(verify(), CorruptionError, "name");
      replaces ? save(path_, 8) : delete_checkpoint(Location::resolve(path_));
      EXPECT_TRUE(std::filesystem::exists(data) && std::filesystem::exists(notes));
    }
  }
}

TEST_F(Format, OnlyWhatASaveWroteIsDeleted) {
  const std::string elsewhere = directory_ / "elsewhere";
  const std::string assets = path_ + "/" + assets_name(manifest().summary.save_id);
  std::filesystem::rename(assets, elsewhere);
  std::filesystem::create_directory_symlink(elsewhere, assets);
  set_contents(path_ + "/model.safetensors", "the user's");
  rewrite([](Manifest& m) { m.table.files[0].name = "model.safetensors"; });

  save(path_, 8);
  delete_checkpoint(Location::resolve(path_));
  EXPECT_EQ(contents_of(elsewhere + "/notes"), "hello");
  EXPECT_EQ(contents_of(path_ + "/model.safetensors"), "the user's");
  EXPECT_EQ(Location::resolve(path_).list().size(), 1);
}

}  // namespace
}  // namespace torchcairn::test
