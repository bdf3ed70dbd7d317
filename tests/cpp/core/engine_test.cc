#include <random>

#include "base/text.h"
#include "core/fragile_file_system.h"
#include "core/host_state.h"

namespace torchcairn::test {
namespace {

Layout random_layout(size_t rank, std::mt19937& random) {
  std::vector<std::string> names;
  Shape sizes;
  std::vector<Placement> placements;
  for (size_t dimension = random() % 3; dimension-- > 0;) {
    names.push_back(formatted("d{}", dimension));
    sizes.push_back(1 + random() % 3);
    const bool shards = rank > 0 && random() % 4 > 0;
    placements.push_back(shards ? Placement::strided_shard(random() % rank, 1 + random() % 3)
                                : Placement::replicate());
  }
  return {Mesh(names, sizes), placements};
}

Sharding shard_of(const Layout& layout, const Shape& shape, int rank) {
  return Sharding::of(layout, shape, layout.mesh().coordinate(rank));
}

void expect_reshards(const Shape& shape, const Layout& from, const Layout& to,
                     const IoOptions& io) {
  SCOPED_TRACE(formatted("{} from {} to {}", shape_text(shape), from.to_string(), to.to_string()));
  const auto disk = FragileFileSystem::mount("engine");
  ThreadRanks(std::ssize(from.mesh().ranks())).run([&](int rank, const auto& group) {
    HostState state;
    state.add("x", shard_of(from, shape, rank), 0);
    state.save("engine://disk/x", {.group = group, .check_replicas = true, .io = io});
  });
  for (const int64_t rank : to.mesh().ranks()) {
    HostState live;
    HostState expected;
    live.add("x", shard_of(to, shape, rank), -7);
    expected.add("x", shard_of(to, shape, rank), 0);
    live.restore("engine://disk/x", {.io = io});
    ASSERT_TRUE(live == expected) << "rank " << rank;
  }
}

TEST(Engine, ReshardsRandomShapesBetweenRandomLayouts) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed)
  for (int round = 0; round < 200; ++round) {
    Shape shape(random() % 4);
    for (int64_t& size : shape) size = random() % 9;
    // Some span several chunks, and several windows of the smallest budget.
    if (round % 5 == 0 && !shape.empty())
      shape[random() % shape.size()] = 200'000 / std::max<int64_t>(volume(shape), 9) + round;
    const Layout from = random_layout(shape.size(), random);
    expect_reshards(shape, from, random_layout(shape.size(), random),
                    {.memory_budget = 1 << 20, .threads = 2});
  }
}

TEST(Engine, ReshardsRowsLongerThanItsWindow) {
  expect_reshards({2, 300'001}, Layout::parse("[Shard(0)] on x=2"),
                  Layout::parse("[Shard(1)] on x=3"), {.memory_budget = 1 << 20});
}

TEST(Engine, MakesFewLargeRequests) {
  const auto disk = FragileFileSystem::mount("engine");
  std::map<std::string, int> counts;
  disk->before = [&](std::string_view operation, const auto&) { ++counts[std::string(operation)]; };
  HostState state;
  state.add("large", Shape{8 << 20}, 0);
  for (int i = 0; i < 4000; ++i) state.add(formatted("small{}", i), Shape{1024}, i);
  state.save("engine://disk/x", {.io = {.threads = 2}});
  EXPECT_LE(counts["write"], 16);
  counts.clear();
  state.restore("engine://disk/x", {.io = {.threads = 2}});
  EXPECT_LE(counts["read"], 20);
}

}  // namespace
}  // namespace torchcairn::test
