// The commit protocol, stopped or failed at every single operation.
#include "base/text.h"
#include "core/fragile_file_system.h"
#include "core/host_state.h"
#include "format/exposure.h"
#include "interop/convert/staging.h"
#include "save/save_stages.h"
#include "training/manager_core.h"

namespace torchcairn::test {
namespace {

using Luck = FragileFileSystem::Luck;
using Disk = std::shared_ptr<FragileFileSystem>;

void save_on_ranks(const std::string& path, int32_t number, int ranks, int& failures) {
  std::atomic<int> failed = 0;
  ThreadRanks(ranks).run([&](int rank, const auto& group) {
    const Layout rows(Mesh({"x"}, {ranks}), {Placement::shard(0)});
    HostState state;
    state.add("a", Sharding::of(rows, {3, 2}, Shape{rank}), number);
    state.add("b", Shape{5}, number);
    try {
      state.save(path, {.assets = {{"in/folder", Asset::bytes("text")}}, .group = group});
    } catch (const StorageError&) {
      ++failed;
    }
  });
  failures = failed;
}

// Runs `work`, and returns every disk that a power loss during it could leave, in order.
std::vector<Disk> disks_during(const Disk& disk, const std::function<void()>& work) {
  std::vector<Disk> disks;
  disk->before = [&](auto, auto&) {
    for (const Luck luck : {Luck::kAll, Luck::kOnlyTheLast, Luck::kNone})
      disks.push_back(disk->after_power_loss(luck));
  };
  work();
  disk->before("end", "");
  disk->before = [](auto, auto&) {};
  return disks;
}

class Durability : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Durability, ::testing::Values(1, 3));

TEST_P(Durability, APowerLossLeavesTheOldCheckpointOrTheNew) {
  const Disk disk = FragileFileSystem::mount("live");
  int failures = 0;
  for (const auto& [old, number] : {std::pair(kNothing, 1), std::pair(1, 2)}) {
    std::set<int32_t> seen;
    int32_t last = kNothing;
    for (const Disk& left : disks_during(
             disk, [&] { save_on_ranks("live://disk/new/x", number, GetParam(), failures); })) {
      const Disk mounted = FragileFileSystem::mount("after", left);
      seen.insert(last = number_at("after://disk/new/x"));
      numbered_state(9)->save("after://disk/new/x");
      ASSERT_EQ(left->list("after://disk/new/x").size(), 2) << "the next save clears up";
    }
    EXPECT_EQ(seen, (std::set{old, number}));
    EXPECT_EQ(last, number) << "a save that has returned is durable";
  }
}

TEST_P(Durability, AFailedOperationFailsAllRanksOrNoneAndLosesNothing) {
  set_log_callback([](auto, auto&) {});
  int failed_saves = 0;
  for (int victim = 0, operations = 1; victim < operations; ++victim) {
    const Disk disk = FragileFileSystem::mount("live");
    int failures = 0;
    save_on_ranks("live://disk/x", 1, GetParam(), failures);
    const size_t files = disk->list("live://disk/x").size();
    operations = 0;
    disk->before = [&](auto, auto&) {
      if (operations++ == victim) throw StorageError("injected");
    };
    save_on_ranks("live://disk/x", 2, GetParam(), failures);
    disk->before = [](auto, auto&) {};
    operations += failures;

    SCOPED_TRACE(formatted("operation {}", victim));
    const int32_t number = number_at("live://disk/x");
    ASSERT_TRUE(failures == 0 ? number == 2 : failures == GetParam() && number != kNothing);
    if (number == 1) {
      EXPECT_EQ(disk->list("live://disk/x").size(), files) << "partial files are gone";
    }
    const Disk after = FragileFileSystem::mount("after", disk->after_power_loss(Luck::kNone));
    EXPECT_GE(number_at("after://disk/x"), failures == 0 ? 2 : 1);
    failed_saves += failures > 0 ? 1 : 0;
  }
  EXPECT_GT(failed_saves, 15);
  set_log_callback(nullptr);
}

TEST(Rivals, AtAnyMomentOneWinsWholeAndTheOtherIsTold) {
  int conflicts = 0;
  for (int moment = 0, operations = 1; moment < operations; ++moment) {
    const Disk disk = FragileFileSystem::mount("live");
    numbered_state(1)->save("live://disk/x");
    operations = 0;
    disk->before = [&](auto, auto&) {
      if (operations++ != moment) return;
      // As another process would: without waiting its turn among this one's saves.
      const auto rival = numbered_state(3);
      KnownPlans plans;
      write_and_commit(plan_save({"live://disk/x", rival->saving()}, plans));
      operations = moment + 2;
    };
    try {
      numbered_state(2)->save("live://disk/x", {.assets = {{"in/folder", Asset::bytes("text")}}});
    } catch (const ConflictError&) {
      ++conflicts;
      EXPECT_EQ(number_at("live://disk/x"), 3);
    }
    disk->before = [](auto, auto&) {};
    EXPECT_GE(number_at("live://disk/x"), 2) << "moment " << moment;
    const size_t entries = number_at("live://disk/x") == 2 ? 3 : 2;
    EXPECT_EQ(disk->list("live://disk/x").size(), entries) << "moment " << moment;
  }
  EXPECT_GT(conflicts, 5);
}

// The number that an exposed file ends with.
int32_t exposed_number(const std::string& path) {
  const Location file = Location::resolve(path);
  if (!file.stat()) return kNothing;
  const auto opened = file.open();
  return read_range(*opened, opened->size() - 4, 1).at(0);
}

TEST(Exposing, APowerLossShowsNoFileOfAnotherSaveAndExposeAddsTheRest) {
  const Disk disk = FragileFileSystem::mount("live");
  const auto save = [](char number) {
    numbered_state(number)->save("live://disk/x",
                                 {.assets = {{"config", Asset::bytes(std::string(4, number))}},
                                  .safetensors = {{"weights", "b"}},
                                  .expose_assets = true});
  };
  int repairs = 0;
  for (const char saved : {1, 2}) {
    for (const Disk& left : disks_during(disk, [&] { save(saved); })) {
      const Disk mounted = FragileFileSystem::mount("after", left);
      const int32_t number = number_at("after://disk/x");
      const int32_t last_weight = number == kNothing ? kNothing : number + 4;
      const auto config = [] { return exposed_number("after://disk/x/config"); };
      const auto weights = [] { return exposed_number("after://disk/x/weights"); };
      ASSERT_THAT(config(), ::testing::AnyOf(kNothing, number));
      ASSERT_THAT(weights(), ::testing::AnyOf(kNothing, last_weight));
      if (number == kNothing) continue;
      repairs += weights() == kNothing ? 1 : 0;
      expose(Location::resolve("after://disk/x"));
      ASSERT_EQ(std::pair(config(), weights()), std::pair(number, last_weight));
    }
  }
  EXPECT_GT(repairs, 5);
}

std::vector<Disk> disks_during_a_save_and_its_pruning() {
  const Disk disk = FragileFileSystem::mount("live");
  torchcairn::ManagerCore run("live://disk/run", {.keep_last = 1});
  const auto save = [&](int32_t step) {
    const auto state = numbered_state(step);
    ASSERT_TRUE(run.step_is_due(step, false));
    run.save(state->saving(), {}, {});
    run.wait();
  };
  save(10);
  return disks_during(disk, [&] { save(20); });
}

TEST(Pruning, APowerLossLeavesAStepToResumeAndNoHalfOfOne) {
  std::set<int64_t> resumed;
  for (const Disk& left : disks_during_a_save_and_its_pruning()) {
    const Disk mounted = FragileFileSystem::mount("live", left);
    EXPECT_THAT(number_at("live://disk/run/10"), ::testing::AnyOf(10, kNothing));
    torchcairn::ManagerCore again("live://disk/run", {.keep_last = 1});
    const auto state = numbered_state(0);
    ASSERT_TRUE(again.restore(std::nullopt, state->restoring(), {}));
    resumed.insert(again.restored()->step);
    EXPECT_TRUE(*state == *numbered_state(again.restored()->step));
    if (again.step_is_due(30, false)) again.save(state->saving(), {}, {});
    again.wait();
    EXPECT_EQ(left->list("live://disk/run").size(), 1);
  }
  EXPECT_EQ(resumed, (std::set<int64_t>{10, 20}));
}

TEST(Pruning, AFailedOperationLeavesAStepToResumeAndTheNextSaveClearsUp) {
  set_log_callback([](auto, auto&) {});
  int failed_saves = 0;
  for (int victim = 0, operations = 1; victim < operations; ++victim) {
    SCOPED_TRACE(formatted("operation {}", victim));
    const Disk disk = FragileFileSystem::mount("live");
    const auto resume_and_save = [](int32_t step, const std::function<void()>& before) {
      torchcairn::ManagerCore run("live://disk/run", {.keep_last = 1, .background = false});
      const auto state = numbered_state(0);
      run.restore(std::nullopt, state->restoring(), {});
      const int64_t resumed = run.restored().value_or(Position()).step;
      EXPECT_TRUE(*state == *numbered_state(resumed));
      before();
      const auto next = numbered_state(step);
      if (run.step_is_due(step, false)) run.save(next->saving(), {}, {});
      return resumed;
    };
    resume_and_save(10, [] {});
    operations = 0;
    bool failed = false;
    try {
      resume_and_save(20, [&] {
        disk->before = [&](auto, auto&) {
          if (operations++ == victim) throw StorageError("injected");
        };
      });
    } catch (const StorageError&) {
      failed = true;
      ++failed_saves;
      ++operations;
    }
    disk->before = [](auto, auto&) {};
    EXPECT_GE(resume_and_save(30, [] {}), failed ? 10 : 20);
    EXPECT_EQ(disk->list("live://disk/run").size(), 1);
  }
  EXPECT_GT(failed_saves, 10);
  set_log_callback(nullptr);
}

TEST(MountedBucket, IsRefusedBeforeAnyDataIsWritten) {
  for (const std::string_view lacking : {"rename", "reopen"}) {
    const Disk disk = FragileFileSystem::mount("bucket");
    std::set<std::string> created;
    disk->before = [&](std::string_view operation, const std::string& path) {
      EXPECT_NE(operation, "write");
      if (operation == "create" && !created.insert(path).second) operation = "reopen";
      if (operation == lacking) throw StorageError("not implemented");
    };
    HostState state;
    state.add("a", Shape{5}, 1);
    EXPECT_FAILS(state.save("bucket://disk/a"), StorageError, "pass its s3:// or gs:// URL");
    EXPECT_FAILS(Staging(Location::resolve("bucket://disk"), {"b"}), StorageError, "s3://");
    EXPECT_THAT(disk->list("bucket://disk/a"), testing::IsEmpty());
  }
}

}  // namespace
}  // namespace torchcairn::test
