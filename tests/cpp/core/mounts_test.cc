// A run through a mount whose caches were filled at every moment of another host's save.
#include "core/caching_file_system.h"
#include "core/fragile_file_system.h"
#include "core/runs.h"
#include "format/commit.h"
#include "format/names.h"
#include "format/removal.h"
#include "run/series.h"
#include "storage/stale_caches.h"

namespace torchcairn::test {
namespace {

constexpr const char* kOnServer = "server://disk/run";
constexpr const char* kOnMount = "mount://disk/run";

// As an evaluator and `ls -R` would.
void fill_caches() {
  const Location run = Location::resolve(kOnMount);
  for (const FileInfo& entry : run.list()) {
    if (!entry.is_directory) continue;
    (run / entry.name).list();
    (run / entry.name / kManifestName).stat();
  }
  (run / "run.pb").stat();
}

void after_a_look_at_each_moment(const std::function<void()>& work,
                                 const std::function<void()>& check) {
  Warnings quiet;
  for (int moment = 0, operations = 1; moment < operations; ++moment) {
    SCOPED_TRACE(formatted("moment {}", moment));
    const auto disk = FragileFileSystem::mount("server");
    const auto mount = CachingFileSystem::mount("server://disk");
    std::atomic<int> count = 0;
    disk->before = [&](auto, auto&) {
      if (count++ == moment) fill_caches();
    };
    work();
    operations = count;
    disk->before = [](auto, auto&) {};
    check();
    if (::testing::Test::HasFailure()) return;
  }
}

void save_two_steps() {
  ManagerCore run(kOnServer, {.keep_last = 1, .background = false, .save = {.io = {.threads = 1}}});
  save_step(run, 1);
  save_step(run, 2);
}

TEST(StaleMount, ARestartResumesTheNewestStepAndItsSaveKeepsThat) {
  after_a_look_at_each_moment(save_two_steps, [] {
    ManagerCore run(kOnMount, {.background = false});
    EXPECT_EQ(restore_number(run), 2);
    save_step(run, 3);
    ManagerCore reader(kOnServer, {.read_only = true});
    EXPECT_EQ(restore_number(reader, 2), 2);
  });
}

TEST(StaleMount, ATrainerResumesTheNewestStep) {
  after_a_look_at_each_moment(save_two_steps, [] {
    EXPECT_EQ(Series(Location::resolve(kOnMount), Naming("")).latest({}), "mount://disk/run/2");
  });
}

TEST(StaleMount, ClearingUpTakesNoCommittedData) {
  after_a_look_at_each_moment(save_two_steps, [] {
    EXPECT_TRUE(remove_strays(Location::resolve(kOnMount) / "2").empty());
    ManagerCore reader(kOnServer, {.read_only = true});
    EXPECT_EQ(restore_number(reader), 2);
  });
}

TEST(StaleMount, AnotherRankWaitsForTheStepThatWasChosen) {
  after_a_look_at_each_moment(save_two_steps, [] {
    const Location manifest = Location::resolve(kOnMount) / "2" / kManifestName;
    await_visible(manifest);
    EXPECT_TRUE(manifest.stat());
  });
}

TEST(StaleMount, ARollbackHolds) {
  const auto roll_back = [] {
    ManagerCore run(kOnServer, {.background = false, .save = {.io = {.threads = 1}}});
    save_step(run, 1);
    save_step(run, 5);
    restore_number(run, 1);
    save_step(run, 2);
  };
  after_a_look_at_each_moment(roll_back, [] {
    ManagerCore run(kOnMount, {});
    EXPECT_EQ(restore_number(run), 2);
  });
}

}  // namespace
}  // namespace torchcairn::test
