#include "base/text.h"
#include "core/host_state.h"
#include "format/commit.h"
#include "save/save_plan.h"
#include "training/warm_start.h"

namespace torchcairn::test {
namespace {

TEST(Ranks, BroadcastThroughTheStoreIfTheyHaveNothingElse) {
  const TempDirectory directory;
  const auto make = [](HostState& state, int32_t first) {
    state.add("large", Shape{300, 500}, first);
    for (const char* key : {"a", "b", "c"}) state.add(key, Shape{3}, first);
  };
  HostState saved;
  make(saved, 1);
  saved.save(directory / "x");
  std::atomic<uint64_t> bytes = 0;
  ThreadRanks(3).run([&](int, const auto& group) {
    HostState live;
    make(live, 0);
    live.restore(directory / "x", {.group = group,
                                   .broadcast = true,
                                   .io = {.memory_budget = 1 << 20,
                                          .progress = [&](uint64_t more) { bytes += more; }}});
    EXPECT_TRUE(live == saved);
  });
  EXPECT_LT(bytes, 1.3 * 4 * 300 * 500);
}

TEST(Ranks, AllHearOfAWarmStartThatOneCannotOpen) {
  const TempDirectory directory;
  numbered_state(1)->save(directory / "0");
  ThreadRanks(2).run([&](int rank, const auto& group) {
    const auto state = numbered_state(0);
    RestoreRequest request{.options = {.group = group, .timeout = 30}};
    EXPECT_FAILS(
        warm_start(opener_for(directory / std::to_string(rank)), state->restoring(), request),
        NotFoundError, "rank 1: there is no checkpoint");
  });
}

TEST(Ranks, OnDisksOfTheirOwnAreToldSo) {
  const TempDirectory directory;
  Commit commit(Location::resolve(directory / "x"));
  Manifest manifest;
  manifest.table.files.emplace_back(
      DataFile{commit.save_id() + "-1-0.safetensors", 100, 0, "", 0, "", 16});
  EXPECT_FAILS(commit.finish(manifest, 0), StorageError, "one shared file system");
}

TEST(SavePlan, FindsOneBadShardAmongAThousand) {
  for (const auto& [shift, complaint] : {std::pair(1, "no shard holds [1400:1401]"),
                                         std::pair(-1, "[1399:1400], on ranks 699 and 700")}) {
    SavePlanner planner(1024);
    for (int rank = 0; rank < 1024; ++rank) {
      Offer offer;
      offer.graph.add_tensor_vertex(offer.graph.add_tensor({DType::kInt8, DType::kInt8, {2048}}));
      offer.holdings.push_back({0, {{2 * rank + (rank == 700 ? shift : 0)}, {2}}});
      planner.add_offer(rank, offer);
    }
    EXPECT_FAILS(std::move(planner).plan({}), MismatchError, complaint);
  }
}

TEST(Ranks, OneThreadsSavesCommitInCallOrderWhateverTheirGroups) {
  const TempDirectory directory;
  ThreadRanks(2).run([&](int rank, const auto& group) {
    const auto state = numbered_state(1);
    const auto slowly = [](uint64_t) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    };
    std::shared_ptr<BackgroundSave> local;
    if (rank == 1) {
      local =
          save_in_background({directory / "own", state->saving(), {.io = {.progress = slowly}}});
      GroupOperation(group, "test", 60).all(Round::kLast, [] {});
      const auto describe = [&] {
        EXPECT_TRUE(local->wait_for(0));
        return state->saving()();
      };
      save_now({directory / "all", describe, {.group = group}});
    } else {
      GroupOperation(group, "test", 60).all(Round::kLast, [] {});
      state->save(directory / "all", {.group = group});
    }
  });
}

}  // namespace
}  // namespace torchcairn::test
