#include "core/fragile_file_system.h"
#include "core/runs.h"

namespace torchcairn::test {
namespace {

using ::testing::ElementsAre;

TEST(Manager, NeedsNoLinks) {
  const auto disk = FragileFileSystem::mount("plain");
  torchcairn::ManagerCore run("plain://disk/run",
                              {.keep_best = 2, .metric = "loss", .reuse = true});
  for (const auto& [step, loss] : std::map<int, double>{{1, 3}, {2, 1}, {3, 2}, {4, 5}})
    save_step(run, step, {{"loss", loss}});
  run.close();
  const History history = run.history();
  EXPECT_THAT(history.steps(), ElementsAre(2, 3, 4));
  EXPECT_EQ(run.best().step, 2);
  verify_checkpoint(opener_for(run.path(4)), {});
}

TEST(Manager, AStepInFlightIsNotListedAndCostsNoOther) {
  const auto disk = FragileFileSystem::mount("held");
  torchcairn::ManagerCore run("held://disk/run", {.keep_last = 1});
  save_step(run, 10);
  run.wait();
  std::shared_ptr<FragileFileSystem> at_the_kill;
  disk->before = [&](std::string_view operation, const auto&) {
    if (operation == "rename") at_the_kill = disk->after_power_loss(FragileFileSystem::Luck::kAll);
  };
  save_step(run, 20);
  run.close();
  const auto after = FragileFileSystem::mount("killed", at_the_kill);
  EXPECT_THAT(History::scan(Location::resolve("killed://disk/run")).steps(), ElementsAre(10));
  EXPECT_THAT(run.history().steps(), ElementsAre(20));
}

TEST(Manager, AFailedDeletionIsLoggedAndTriedAgain) {
  const auto disk = FragileFileSystem::mount("sticky");
  Warnings warnings;
  torchcairn::ManagerCore run("sticky://disk/run", {.keep_last = 1, .background = false});
  save_step(run, 1);
  disk->before = [](std::string_view operation, const std::string& path) {
    if (operation == "remove" && path.ends_with("/1/manifest.pb")) throw StorageError("busy");
  };
  save_step(run, 2);
  EXPECT_THAT(warnings.lines, ElementsAre("could not prune step 1: busy"));
  disk->before = [](auto, auto&) {};
  save_step(run, 3);
  EXPECT_THAT(run.history().steps(), ElementsAre(3));
}

TEST(Manager, DoesNotFallBackFromAFailingDisk) {
  const auto disk = FragileFileSystem::mount("failing");
  torchcairn::ManagerCore run("failing://disk/run", {.background = false});
  save_step(run, 1);
  save_step(run, 2);
  disk->before = [](std::string_view operation, const std::string& path) {
    if (operation == "read" && path.ends_with("/2/manifest.pb")) throw StorageError("I/O error");
  };
  const auto state = numbered_state(0);
  EXPECT_FAILS(run.restore(std::nullopt, state->restoring(), {}), StorageError, "I/O error");
}

}  // namespace
}  // namespace torchcairn::test
