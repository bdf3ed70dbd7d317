#include "core/fragile_file_system.h"
#include "core/run_story.h"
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
  disk->before = [&](std::string_view operation, const std::string& path) {
    if (operation == "rename" && path.ends_with(".pending"))
      at_the_kill = disk->after_power_loss(FragileFileSystem::Luck::kAll);
  };
  save_step(run, 20);
  run.close();
  const auto after = FragileFileSystem::mount("killed", at_the_kill);
  EXPECT_THAT(History::scan(Location::resolve("killed://disk/run")).steps(), ElementsAre(10));
  EXPECT_THAT(run.history().steps(), ElementsAre(20));
}

TEST(Manager, AFailedDeletionIsLoggedAndFinishedByThisLifeOrTheNext) {
  for (const std::string ending : {"manifest.pb", ".safetensors", ".dropped"}) {
    for (const bool restarts : {false, true}) {
      const auto disk = FragileFileSystem::mount("sticky");
      Warnings warnings;
      const ManagerOptions options{.keep_last = 1, .background = false};
      std::optional<ManagerCore> run(std::in_place, "sticky://disk/run", options);
      save_step(*run, 1);
      disk->before = [&](std::string_view operation, const std::string& path) {
        if ((operation == "remove" || operation == "rename") &&
            path.find("/1/") != std::string::npos && path.ends_with(ending))
          throw StorageError("busy");
      };
      save_step(*run, 2);
      EXPECT_THAT(warnings.lines, ElementsAre("could not prune step 1: busy"));
      disk->before = [](auto, auto&) {};
      if (restarts) run.emplace("sticky://disk/run", options);
      save_step(*run, 3);
      EXPECT_THAT(disk->names("sticky://disk/run"), ElementsAre("3")) << ending << restarts;
    }
  }
}

TEST(Manager, ADeltaThatCannotBeDeletedKeepsItsBase) {
  const auto disk = FragileFileSystem::mount("chained");
  const Warnings warnings;
  const Location run = Location::resolve("chained://disk/run");
  const auto save = [](ManagerCore& manager, int32_t step) {
    const TrainedState state(0, 1, step);
    if (manager.step_is_due(step, true)) manager.save(state.saving(), {}, {});
  };
  ManagerCore first(run.path(), {.background = false, .deltas = true});
  for (const int32_t step : {1, 2, 3}) save(first, step);
  first.close();
  ASSERT_TRUE(History::scan(run).latest()->summary.needs_base());
  disk->before = [&](std::string_view operation, const std::string& path) {
    if (operation == "rename" && path.ends_with("/3/manifest.pb")) throw StorageError("busy");
    if (operation == "remove" && path.ends_with("/3/manifest.pb")) throw StorageError("busy");
  };
  ManagerCore second(run.path(), {.keep_last = 1, .background = false});
  save(second, 4);
  verify_checkpoint(opener_for((run / "3").path()), {});
  disk->before = [](auto, auto&) {};
  save(second, 5);
  EXPECT_THAT(second.history().steps(), ElementsAre(5));
}

TEST(Manager, ASaveAfterARollbackReadsNoMoreThanAnyOther) {
  std::array<int, 2> operations{};
  for (const bool rolls_back : {false, true}) {
    const auto disk = FragileFileSystem::mount("long");
    const Warnings warnings;
    torchcairn::ManagerCore run("long://disk/run", {.background = false});
    for (int32_t step = 1; step <= 150; ++step) {
      if (step == 101 && rolls_back) restore_number(run, 1);
      if (step == 150) disk->before = [&](auto, auto&) { ++operations.at(rolls_back); };
      save_step(run, step);
    }
    EXPECT_LT(Location::resolve("long://disk/run/150/manifest.pb").open()->size(), 1000);
  }
  EXPECT_LT(operations[1], operations[0] + 20);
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
