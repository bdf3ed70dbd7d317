// One manager, called from several threads. This says most under `./dev test-threads`.
#include <ATen/ops/ones.h>

#include <thread>

#include "support.h"
#include "torchcairn/torchcairn.h"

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

}  // namespace
}  // namespace torchcairn::test
