// Managers and followers, called from several threads. This says most under `./dev test-threads`.
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <thread>

#include "support.h"
#include "torchcairn/torchcairn.h"

struct HalfOfTable {
  int rank = 0;
  at::Tensor columns = at::ones({100, 4});

  int64_t sum_of_first_row() const { return columns[0].sum().item<int64_t>(); }
};

template <>
struct torchcairn::StateTraits<HalfOfTable> {
  static State state(HalfOfTable& it) {
    const Shard half{{100, 8}, Layout::parse("[Shard(1)] on tp=2"), it.rank};
    return {{"table", sharded(it.columns, half)}};
  }
};

namespace torchcairn::test {
namespace {

TEST(Threads, TakeTurnsAtAManager) {
  const TempDirectory directory;
  const State state = {{"x", at::ones(1000)}};
  Manager manager(directory / "run", state, {.keep_last = 2, .metric = "loss"});
  manager.save(0);
  std::atomic<int64_t> next = 1;
  const std::vector<std::function<void()>> calls = {
      [&] {
        try {
          manager.save(next++, {{"loss", 1}});
        } catch (const InvalidArgumentError& error) {
          EXPECT_THAT(error.what(), ::testing::HasSubstr("already")) << "it was overtaken";
        }
      },
      [&] { manager.restore(); },
      [&] { EXPECT_TRUE(manager.status().is_complete()); },
      [&] { manager.report({{"other", 2}}); },
      [&] { manager.set_state(state); },
      [&] { manager.best_step(); },
      [&] { EXPECT_FALSE(manager.should_stop() || manager.recovery()); },
      [&] { manager.wait_for_snapshot(); },
      [&] { manager.wait(); }};
  {
    std::vector<std::jthread> threads;
    for (size_t thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&, thread] {
        for (size_t i = 0; i < 90; ++i) EXPECT_NO_THROW(calls[(i + 2 * thread) % calls.size()]());
      });
    }
  }
  manager.close();
  EXPECT_EQ(manager.steps().size(), 2);
}

TEST(Threads, ACallFromInsideASaveMayLookButNotSave) {
  const TempDirectory directory;
  std::optional<Manager> manager;
  const auto write_assets = [&](const std::string&) {
    EXPECT_THAT(manager->steps(), ::testing::IsEmpty());
    EXPECT_FAILS(manager->save(2), InvalidArgumentError, "the manager is busy");
    EXPECT_FAILS(save(directory / "x", State()), InvalidArgumentError, "saving is busy");
  };
  manager.emplace(directory / "run", State(),
                  ManagerOptions{.save = {.write_assets = write_assets}});
  manager->save(1);
  EXPECT_THAT(manager->steps(), ::testing::ElementsAre(1));
}

TEST(Threads, FollowersOfAGroupSwitchTogether) {
  constexpr int64_t kLast = 30;
  const TempDirectory run;
  const at::Tensor trained = at::full({100, 8}, 0.0);
  Manager manager(run.path(), {{"table", trained}}, {.background = false, .deltas = true});
  manager.save(0);
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::array<std::vector<int64_t>, 2> served;
  const auto serve = [&](int rank) {
    const auto make = [rank] { return std::make_shared<HalfOfTable>(rank); };
    Follower follower(run.path(), make,
                      {.poll_seconds = 0.001, .group = store_group(store, rank, 2)});
    for (; follower.step() != kLast; follower.refresh()) {
      const auto model = follower.lease();
      EXPECT_EQ(model->sum_of_first_row(), 4 * model.step());
      served.at(rank).push_back(model.step());
    }
    EXPECT_TRUE(follower.refresh(7));
    EXPECT_FAILS(follower.refresh(kLast + 1), NotFoundError, "has no step 31");
    EXPECT_EQ(follower.lease()->sum_of_first_row(), 4 * 7);
    EXPECT_TRUE(follower.wait(kLast));
    EXPECT_FAILS(Follower(run.path(), make), InvalidArgumentError, "is sharded");
  };
  {
    const std::array<std::jthread, 2> ranks = {std::jthread(serve, 0), std::jthread(serve, 1)};
    for (int64_t step = 1; step <= kLast; ++step) {
      trained[0].fill_(step);
      manager.save(step);
    }
  }
  EXPECT_EQ(served[0], served[1]);
}

}  // namespace
}  // namespace torchcairn::test
