// Whatever happens to the files, verify fails, and a read fails or is right.
#include <cstring>

#include "base/text.h"
#include "core/host_state.h"

namespace torchcairn::test {
namespace {

namespace fs = std::filesystem;

// Two ranks write two data files of one size, and there are two assets of one size.
class Damage : public ::testing::Test {
 protected:
  Damage() {
    save(path_, 7);
    for (const auto& entry : fs::recursive_directory_iterator(path_)) {
      if (!entry.is_directory()) sound_[entry.path()] = contents_of(entry.path());
    }
    EXPECT_EQ(sound_.size(), 5);
  }

  static void save(const std::string& path, int32_t number) {
    ThreadRanks(2).run([&](int rank, const auto& group) {
      HostState state;
      state.add("x", Sharding::of(Layout::parse("[Shard(0)] on x=2"), {4, 3}, Shape{rank}), number);
      state.save(path, {.assets = {{"a", Asset::bytes(formatted("a{}", number))},
                                   {"b", Asset::bytes(formatted("b{}", number))}},
                        .group = group});
    });
  }

  // Checks the checkpoint with these files changed or gone, and then repairs it.
  void expect_noticed(const std::map<std::string, std::optional<std::string>>& changes) {
    for (const auto& [file, contents] : changes) {
      contents ? set_contents(file, *contents) : void(fs::remove(file));
    }
    const bool has_manifest = fs::exists(path_ + "/manifest.pb");
    const auto fails = [&](const std::function<void()>& read) {
      try {
        read();
      } catch (const CorruptionError& error) {
        EXPECT_THAT(error.what(), ::testing::HasSubstr(path_));
        return true;
      } catch (const NotFoundError&) {
        return !has_manifest;
      }
      return false;
    };
    EXPECT_TRUE(fails([&] { verify_checkpoint(opener_for(path_), {}); }));
    fails([&] { expect_right_load(); });
    fails([&] { expect_right_column(); });
    fails([&] { EXPECT_EQ(load_asset(opener_for(path_), "a").contents, "a7"); });
    for (const auto& [file, contents] : changes) set_contents(file, sound_[file]);
  }

  void expect_right_load() const {
    Elements expected(12);
    std::iota(expected.begin(), expected.end(), 7);
    const Loaded loaded = load_state(opener_for(path_), {}, {}, new_host_array);
    ASSERT_EQ(loaded.graph.vertices[kRoot].children.at(0).name, "x");
    ASSERT_EQ(loaded.arrays.at(0)->shape(), (Shape{4, 3}));
    EXPECT_EQ(std::memcmp(loaded.arrays[0]->host_view()->data, expected.data(), 48), 0);
  }

  // A partial read takes another way through the engine.
  void expect_right_column() const {
    HostState state;
    const Elements& column =
        state.add("x", Sharding::of(Layout::parse("[Shard(1)] on x=3"), {4, 3}, Shape{1}), 0);
    state.restore(path_);
    EXPECT_EQ(column, (Elements{8, 11, 14, 17}));
  }

  void TearDown() override {
    verify_checkpoint(opener_for(path_), {});
    expect_right_load();
    expect_right_column();
  }

  TempDirectory directory_;
  std::string path_ = directory_ / "checkpoint";
  std::map<std::string, std::string> sound_;
};

TEST_F(Damage, EveryFlippedByte) {
  for (const auto& [file, sound] : sound_) {
    for (size_t at = 0; at < sound.size() && !HasFailure(); ++at) {
      SCOPED_TRACE(formatted("{} at {}", file, at));
      for (const int mask : {1 << at % 8, 0xFF}) {
        std::string flipped = sound;
        flipped[at] = static_cast<char>(flipped[at] ^ mask);
        expect_noticed({{file, flipped}});
      }
    }
  }
}

TEST_F(Damage, EveryTruncationAndAnExtension) {
  for (const auto& [file, sound] : sound_) {
    for (size_t size = 0; size < sound.size() && !HasFailure(); ++size) {
      SCOPED_TRACE(formatted("{} cut to {}", file, size));
      expect_noticed({{file, sound.substr(0, size)}});
    }
    expect_noticed({{file, sound + '\0'}});
  }
}

TEST_F(Damage, AFileIsMissingOrZeroed) {
  for (const auto& [file, sound] : sound_) {
    SCOPED_TRACE(file);
    expect_noticed({{file, std::nullopt}});
    expect_noticed({{file, std::string(sound.size(), '\0')}});
  }
}

TEST_F(Damage, AnyTwoFilesAreSwapped) {
  for (const auto& [first, first_contents] : sound_) {
    for (const auto& [second, second_contents] : sound_) {
      SCOPED_TRACE(formatted("{} and {}", first, second));
      if (first < second) expect_noticed({{first, second_contents}, {second, first_contents}});
    }
  }
}

TEST_F(Damage, AnyFileIsTakenFromAnotherSave) {
  save(directory_ / "other", 8);
  for (const auto& other : fs::recursive_directory_iterator(directory_ / "other")) {
    if (other.is_directory()) continue;
    for (const auto& [file, sound] : sound_) {
      SCOPED_TRACE(formatted("{} as {}", other.path().string(), file));
      expect_noticed({{file, contents_of(other.path())}});
    }
  }
}

}  // namespace
}  // namespace torchcairn::test
