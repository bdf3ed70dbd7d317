// Checkpoints past the limits, with right checksums, are refused by a process that has 1 GB.
#include "base/limits.h"

#include <sys/resource.h>

#include "base/text.h"
#include "core/saved_checkpoint.h"
#include "format/commit.h"
#include "interop/tensorflow/bundle.h"
#include "interop/tensorflow/table.h"

namespace torchcairn::test {
namespace {

std::string repeated(std::string_view item, size_t count) {
  std::string bytes(item);
  bytes.reserve(item.size() * count);
  while (bytes.size() < item.size() * count)
    bytes.append(bytes.data(), std::min(bytes.size(), item.size() * count - bytes.size()));
  return bytes;
}

// A protobuf field that has a length.
std::string field(int number, std::string_view contents) {
  std::string bytes(1, static_cast<char>(number << 3 | 2));
  append_varint(bytes, contents.size());
  return bytes.append(contents);
}

// In a child, because the cap cannot be lifted. It fails if `work` runs out of memory.
void expect_under_cap(const std::function<void()>& work) {
  const auto capped = [&] {
    const rlimit cap{1'000'000'000, 1'000'000'000};
    if (setrlimit(RLIMIT_AS, &cap) != 0) std::abort();
    work();
    std::_Exit(::testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(capped(), ::testing::ExitedWithCode(0), "");
}

class Limits : public SavedCheckpoint {
 protected:
  void replace_section(SectionKind kind, std::string bytes) const {
    std::vector<RawSection> sections = sections_of(sound_);
    sections[kind - kSummary].bytes = std::move(bytes);
    set_contents(manifest_, framed(sections));
  }

  static void expect_refused(const std::string& path, const std::string& complaint) {
    SCOPED_TRACE(complaint);
    expect_under_cap([&] {
      LiveState taker;  // Takes whatever was saved.
      taker.graph.add({.kind = VertexKind::kDict, .traits = {.role = Role::kVariable}});
      const auto live = [&]() -> const LiveState& { return taker; };
      const std::vector<std::function<void()>> reads = {
          [&] { verify_checkpoint(opener_for(path), {}); },
          [&] { load_state(opener_for(path), {}, {}, new_host_array); },
          [&] { restore_state(opener_for(path), live, {.make_array = new_host_array}); }};
      for (const auto& read : reads) {
        try {
          read();
          std::cerr << "it was read\n";
        } catch (const CheckpointError& error) {
          if (error.message().find(complaint) != std::string::npos) continue;
          std::cerr << error.what() << '\n';
        }
        std::_Exit(1);
      }
    });
  }
  void expect_refused(const std::string& complaint) const { expect_refused(path_, complaint); }

  const std::string sound_ = contents_of(manifest_);
};

TEST_F(Limits, TheManifestsSize) {
  patch_frame(24 + 2, 1);
  expect_refused("more than 65536 sections");

  set_contents(manifest_, sound_);
  patch_frame(32 + 8 + 4, 4);
  std::filesystem::resize_file(manifest_, sound_.size() + (uint64_t{4} << 32U));
  expect_refused("a section has more than 268435456 bytes");

  set_contents(manifest_, sound_);
  patch_frame(32 + 8 + 3, 8);
  expect_refused("bytes instead of");
}

// Parsed, each of these would take several gigabytes.
TEST_F(Limits, WhatASectionHolds) {
  constexpr size_t kMany = kMaxFields + 1;
  replace_section(kGraph, repeated(field(1, ""), kMany));
  expect_refused("more than 4000000 objects");
  replace_section(kGraph, field(1, repeated(field(1, ""), kMany)));
  expect_refused("more than 32000000 fields");
  replace_section(kGraph, field(1, "") + field(2, field(3, repeated("\1", kMany))));
  expect_refused("more than 64 dimensions");
  replace_section(kSummary, field(7, field(6, field(1, repeated("\1", kMany)))));
  expect_refused("more than 32000000 fields");
  replace_section(kFiles, repeated(field(1, ""), kMany));
  expect_refused("more than 4000000 data files");
  replace_section(kPieces, field(1, repeated("\1", kMany)));
  expect_refused("more than 2000000 pieces");
}

TEST_F(Limits, Depth) {
  rewrite([](Manifest& m) {
    for (VertexId parent = kRoot; m.graph.vertices.size() < 100'000;) {
      const VertexId child = m.graph.add({.kind = VertexKind::kDict});
      m.graph.link(std::exchange(parent, child), "next", child);
    }
  });
  expect_refused("more than 200 levels");

  std::string value;
  for (size_t depth = 0; depth <= 5000; ++depth) {
    value = field(5, field(1, value));
    if (depth != kMaxValueDepth && depth != 5000) continue;
    replace_section(kGraph, field(1, field(7, value)));
    expect_refused("nest");
  }
}

TEST_F(Limits, SizesThatOverflowOrExceedTheFile) {
  rewrite([](Manifest& m) { m.graph.tensors[1].shape = {int64_t{1} << 32, int64_t{1} << 32}; });
  expect_refused("too large");

  // 2 GB, which could be allocated without the cap, and 4 PB, which could not even be planned.
  for (const int64_t elements : {int64_t{1} << 29, int64_t{1} << 50}) {
    set_contents(manifest_, sound_);
    Manifest m = manifest();
    const auto expect_refused_now = [&](const std::string& complaint) {
      set_contents(manifest_, encode_manifest(m));
      expect_refused(complaint);
    };
    m.graph.tensors[1].shape = {elements};
    expect_refused_now("no shard holds");
    m.pieces[1][0].box.shape = {elements};
    expect_refused_now("outside its file");
    DataFile& file = m.table.files[0];
    file.chunk_size = 16 * kMiB;
    file.table_offset += 4 * elements;
    file.size = file.table_offset + kHashSize * (2 + elements / (4 * kMiB));
    expect_refused_now(elements < INT32_MAX ? "bytes instead of" : "do not fit");
  }

  set_contents(manifest_, sound_);
  rewrite([](Manifest& m) {
    // The largest file that a hash table can cover, many times over.
    DataFile& file = m.table.files[0];
    file.chunk_size = 16 * kMiB;
    file.table_offset = uint64_t{1} << 46U;
    file.size = file.table_offset + kMaxHeaderBytes;
    m.pieces[1][0].box.shape = m.graph.tensors[1].shape = {int64_t{1} << 43};
  });
  expect_refused("bytes instead of");
}

TEST_F(Limits, ExponentiallyManyPaths) {
  rewrite([](Manifest& m) {
    VertexId below = m.graph.vertices[kRoot].child("a");
    for (int level = 0; level < 150; ++level) {
      const VertexId above = m.graph.add({.kind = VertexKind::kDict});
      for (const char* name : {"l", "r"}) m.graph.link(above, name, below);
      below = above;
    }
    m.graph.link(kRoot, "maze", below);
  });
  expect_under_cap([&] {
    verify();
    EXPECT_EQ(load().arrays.size(), 2);
    EXPECT_EQ(load_state(opener_for(path_), {.select = {"maze.l"}}, {}, new_host_array).arrays[1],
              nullptr);
    EXPECT_TRUE(inspect_checkpoint(opener_for(path_)).tensors.contains("b"));
    EXPECT_EQ(number_at(path_), 7);
  });
}

TEST_F(Limits, ASavePastThemCommitsNothing) {
  Manifest m = manifest();
  m.graph.tensors[0].shape.resize(kMaxTensorRank + 1);
  Commit commit(Location::resolve(path_));
  EXPECT_FAILS(commit.finish(m, 0), UnsupportedError, "more than 64 dimensions");
  EXPECT_EQ(number_at(path_), 7);
}

TEST_F(Limits, AValueThatCannotBeCopiedEndsNoProcess) {
  expect_under_cap([] {
    const Value large = Value::list(Value::List(8'000'000));
    EXPECT_THROW(std::ignore = Value(large), std::bad_alloc);
  });
}

TEST_F(Limits, OfOtherFormats) {
  const std::string file = directory_ / "x.safetensors";
  const auto write_header = [&](const std::string& header) {
    std::string length;
    append_fixed<uint64_t>(length, header.size());
    set_contents(file, length + header);
  };
  write_header(formatted(R"({{"x":[{}0]}})", repeated("0,", kMaxFields)));
  expect_refused(file, "more than 32000000 items");
  write_header(R"({"x":{"dtype":"U8","shape":[2000000000],"data_offsets":[0,2000000000]}})");
  expect_refused(file, "cut short");

  const std::string index = directory_ / "x.index";
  set_contents(index, encode_table({{"", "\x08\x01"}, {"w", repeated(field(7, ""), 20'000'000)}}));
  expect_refused(index, "more than 2000000 slices");
}

}  // namespace
}  // namespace torchcairn::test
