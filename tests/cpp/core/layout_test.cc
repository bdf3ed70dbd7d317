#include <random>

#include "layout/box.h"
#include "layout/box_index.h"
#include "layout/coverage.h"
#include "layout/sharding.h"
#include "support.h"

namespace torchcairn::test {
namespace {

using Rows = std::vector<int64_t>;

std::vector<Rows> rows_by_rank(const std::string& text, int64_t count) {
  const Layout layout = Layout::parse(text);
  std::vector<Rows> held;
  for (const int64_t rank : layout.mesh().ranks()) {
    Rows& rows = held.emplace_back();
    for (const Box& box : layout.boxes({count}, layout.mesh().coordinate(rank).value())) {
      for (int64_t i = 0; i < box.shape[0]; ++i) rows.push_back(box.origin[0] + i);
    }
  }
  return held;
}

TEST(Layout, ShardsAsPyTorchDoes) {
  using Held = std::vector<Rows>;
  EXPECT_EQ(rows_by_rank("[Shard(0)] on x=4", 5), (Held{{0, 1}, {2, 3}, {4}, {}}));
  const std::string fsdp_with_tp = "[StridedShard(0, 2), Shard(0)] on dp=2,tp=2";
  EXPECT_EQ(rows_by_rank(fsdp_with_tp, 8), (Held{{0, 1}, {4, 5}, {2, 3}, {6, 7}}));
  EXPECT_EQ(rows_by_rank(fsdp_with_tp, 5), (Held{{0, 1}, {3}, {2}, {4}}));
  EXPECT_EQ(rows_by_rank("[StridedShard(0, 2), Shard(0)] on dp=3,tp=2", 7),
            (Held{{0, 1}, {4}, {2, 3}, {5}, {}, {6}}));
  EXPECT_EQ(rows_by_rank("[StridedShard(0, 2)] on x=2", 8), (Held{{0, 1, 4, 5}, {2, 3, 6, 7}}));
}

TEST(Layout, ReadsBackWhatItPrints) {
  for (const char* text :
       {"[Shard(1), Replicate] on dp=2,tp=3", "[StridedShard(0, 4)] on tp=2@5,4", "[] on "}) {
    EXPECT_EQ(Layout::parse(text).to_string(), text);
  }
}

TEST(Layout, ReadsTensorFlowStrings) {
  const std::string devices = "/job:w/task:0/device:CPU:0,/job:w/task:0/device:CPU:1";
  const std::map<std::string, std::string> cases = {
      {"sharding_specs:x,unsharded, mesh:m|x=2|0,1|0,1|" + devices, "[Shard(0)] on x=2"},
      {"sharding_specs:unsharded,x mesh:m|x=2|*CPU", "[Shard(1)] on x=2"},
      {"parted:y,x, mesh:|x=2,y=1|4,5|5|/job:w/task:1/device:CPU:0|" + devices,
       "[Shard(1), Shard(0)] on x=2,y=1@4,5"},
      {"sharding_specs: mesh:m|x=2|*CPU", "[Replicate] on x=2"},
      {"sharding_specs:scalar, mesh:m|x=2|*CPU", "[Replicate] on x=2"},
      {"maximal:true, mesh:/job:localhost/replica:0/task:0/device:CPU:0", "[] on "},
      {"empty_layout", "[] on "}};
  for (const auto& [theirs, ours] : cases) EXPECT_EQ(Layout::parse(theirs).to_string(), ours);
}

TEST(Layout, RefusesNonsense) {
  for (const char* text : {"", "[Shard(0)] on x=0", "[Shard(-1)] on x=2", "[Shard(0)] on x=2,y=2",
                           "[Shard(0) Replicate] on x=2,y=2", "[Replicate] on x=2@1,1",
                           "[Replicate, Replicate] on x=2,x=2", "[Replicate] on x=99999999999",
                           "sharding_specs:x,x, mesh:m|x=2|*CPU",
                           "sharding_specs:any, mesh:m|x=2|*CPU", "sharding_specs:x,"}) {
    EXPECT_THROW(Layout::parse(text), InvalidArgumentError) << text;
  }
  EXPECT_FAILS(Layout::parse("[Partial] on x=2"), InvalidArgumentError, "reduce it first");
  EXPECT_FAILS(Layout::parse("[Shard(1)] on x=2").boxes({4}, {0}), InvalidArgumentError,
               "does not have");
  EXPECT_FAILS(Layout::parse("[Shard(0)] on x=2").boxes({4}, {2}), InvalidArgumentError,
               "not a coordinate");
}

TEST(Mesh, HasSubMeshes) {
  const Mesh mesh = Mesh::parse("pp=2,dp=2,tp=2");
  EXPECT_EQ(mesh.coordinate(6), (Shape{1, 1, 0}));
  EXPECT_EQ(mesh.coordinate(8), std::nullopt);
  EXPECT_EQ(mesh.submesh({"tp"}, 6).to_string(), "tp=2@6,7");
  EXPECT_EQ(mesh.submesh({"tp", "pp"}, 2).to_string(), "tp=2,pp=2@2,6,3,7");
}

TEST(Box, SlabsFollowEachOtherWithinTheirLimit) {
  const Box box{{1, 0, 2}, {3, 4, 5}};
  for (const int64_t limit : {1, 3, 5, 19, 20, 45, 60}) {
    int64_t next = 0;
    for_each_slab(box, limit, [&](const Box& slab) {
      EXPECT_LE(volume(slab.shape), limit);
      EXPECT_EQ(offset_of(translate(slab, box.origin, {0, 0, 0}).origin, dense_strides(box.shape)),
                next);
      next += volume(slab.shape);
    });
    EXPECT_EQ(next, 60);
  }
}

TEST(Coverage, AgreesWithCounting) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed)
  const Box region = whole({3, 3});
  int whole_covers = 0;
  for (int round = 0; round < 5000; ++round) {
    std::vector<Box> boxes(1 + random() % 3);
    std::vector<const Box*> pointers;
    std::array<int, 9> counts{};
    for (Box& box : boxes) {
      for (int axis = 0; axis < 2; ++axis) {
        box.origin.push_back(random() % 2 * (random() % 3));
        box.shape.push_back(random() % 2 == 0 ? 3 - box.origin.back() : 1);
      }
      pointers.push_back(&box);
      for_each_slab(box, 1, [&](const Box& cell) { ++counts.at(offset_of(cell.origin, {3, 1})); });
    }
    const auto fault = check_coverage(region, pointers);
    ASSERT_EQ(!fault, std::ranges::count(counts, 1) == 9);
    if (!fault) {
      ++whole_covers;
      continue;
    }
    const int holders = counts.at(offset_of(fault->where.origin, {3, 1}));
    EXPECT_TRUE(fault->kind == CoverageFault::Kind::kGap ? holders == 0 : holders > 1);
  }
  EXPECT_GT(whole_covers, 100);
}

TEST(BoxIndex, FindsWhatTryingEachBoxFinds) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed)
  const auto draw = [&] {
    Box box;
    for (const int longest : {3, 40, 10}) {
      box.origin.push_back(std::uniform_int_distribution(0, 40)(random));
      box.shape.push_back(std::uniform_int_distribution(0, longest)(random));
    }
    return box;
  };
  for (const size_t count : {0, 1, 9, 1000}) {
    std::vector<Block> blocks(count);
    for (Block& block : blocks) block.box = draw();
    const BoxIndex index = BoxIndex::of(blocks);
    for (int round = 0; round < 100; ++round) {
      const Box wanted = draw();
      std::vector<size_t> expected;
      for (size_t i = 0; i < count; ++i) {
        if (intersect(blocks[i].box, wanted)) expected.push_back(i);
      }
      EXPECT_EQ(index.meeting(wanted), expected);
    }
  }
}

}  // namespace
}  // namespace torchcairn::test
