// A run beside other writers, at every moment of a save, and beside its own slow pruning.
#include <future>

#include "core/fragile_file_system.h"
#include "core/runs.h"
#include "save/save_stages.h"

namespace torchcairn::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Rival : public ::testing::TestWithParam<int32_t> {};
INSTANTIATE_TEST_SUITE_P(ItsStep, Rival, ::testing::Values(5, 20, 30));

TEST_P(Rival, KeepsItsCommitWheneverItLands) {
  Warnings quiet;
  const std::string path = formatted("live://disk/run/{}", GetParam());
  int conflicts = 0;
  for (int moment = 0, operations = 1; moment < operations; ++moment) {
    SCOPED_TRACE(formatted("moment {}", moment));
    const auto disk = FragileFileSystem::mount("live");
    torchcairn::ManagerCore run("live://disk/run", {.keep_last = 1, .background = false});
    save_step(run, 10);
    operations = 0;
    bool had_committed = false;
    disk->before = [&](auto, auto&) {
      if (operations++ != moment) return;
      had_committed = Location::resolve("live://disk/run/20/manifest.pb").stat().has_value();
      const auto rival = numbered_state(99);
      KnownPlans plans;
      write_and_commit(plan_save({path, rival->saving()}, plans));
      operations = moment + 2;
    };
    try {
      save_step(run, 20);
      disk->before = [](auto, auto&) {};
      if (moment >= operations) break;
      EXPECT_TRUE(had_committed);
      EXPECT_FAILS(save_step(run, 21), ConflictError, formatted("step {}", GetParam()));
    } catch (const ConflictError&) {
      ++conflicts;
      EXPECT_EQ(number_at("live://disk/run/10"), 10);
    }
    disk->before = [](auto, auto&) {};
    EXPECT_EQ(number_at(path), 99);
  }
  EXPECT_GT(conflicts, 20);
}

TEST(Writers, AStepThatWasReplacedLongAgoIsNotPruned) {
  Warnings warnings;
  const auto disk = FragileFileSystem::mount("live");
  torchcairn::ManagerCore run("live://disk/run", {.keep_last = 50, .background = false});
  for (int32_t step = 1; step <= 50; ++step) save_step(run, step);
  numbered_state(99)->save("live://disk/run/1");
  save_step(run, 51);
  EXPECT_THAT(warnings.lines, ElementsAre(HasSubstr("another writer has replaced")));
  EXPECT_FAILS(save_step(run, 52), ConflictError, "step 1 ");
  EXPECT_EQ(number_at("live://disk/run/1"), 99);
}

// Stops the pruning at the first manifest that it removes. It serves a real directory.
class HeldPruning final : public FileSystem {
 public:
  std::unique_ptr<ReadableFile> open(const std::string& path) override {
    return disk_->open(local(path));
  }
  std::unique_ptr<WritableFile> write(const std::string& path, WriteMode mode) override {
    return disk_->write(local(path), mode);
  }
  std::optional<FileInfo> stat(const std::string& path) override {
    return disk_->stat(local(path));
  }
  std::vector<FileInfo> list(const std::string& path) override { return disk_->list(local(path)); }
  void make_directory(const std::string& path) override { disk_->make_directory(local(path)); }
  void sync_directory(const std::string& path) override { disk_->sync_directory(local(path)); }
  void remove_directory(const std::string& path) override { disk_->remove_directory(local(path)); }
  void rename(const std::string& from, const std::string& to) override {
    if (from.ends_with("manifest.pb")) is_free.wait(false);
    disk_->rename(local(from), local(to));
  }
  void remove(const std::string& path) override { disk_->remove(local(path)); }

  void release() {
    is_free = true;
    is_free.notify_all();
  }

  std::atomic<bool> is_free = false;

 private:
  std::string local(const std::string& path) const {
    return directory_.path() + path.substr(std::string_view("held://disk").size());
  }

  TempDirectory directory_;
  std::shared_ptr<FileSystem> disk_ = local_file_system();
};

TEST(Pruning, ComesAfterTheAnswerAndEveryRankWaitsForIt) {
  const auto disk = std::make_shared<HeldPruning>();
  register_file_system("held", disk);
  std::atomic<int> answered = 0;
  ThreadRanks ranks(3);
  ranks.run([&](int, const auto& group) {
    torchcairn::ManagerCore run("held://disk/run",
                                {.keep_last = 1, .background = false, .save = {.group = group}});
    save_step(run, 1);
    save_step(run, 2);
    EXPECT_TRUE(disk->stat("held://disk/run/1/manifest.pb"));
    if (++answered == 3) disk->release();
    EXPECT_THAT(run.history().steps(), ElementsAre(2));
  });
  EXPECT_THAT(ranks.store, ::testing::IsEmpty());
  register_file_system("held", nullptr);
}

TEST(Pruning, EndsBeforeAStepThatItDeletesIsSavedAgain) {
  Warnings quiet;
  const auto disk = std::make_shared<HeldPruning>();
  register_file_system("held", disk);
  {
    torchcairn::ManagerCore keeping_all("held://disk/run", {.background = false});
    for (const int32_t step : {1, 3}) save_step(keeping_all, step);
  }
  torchcairn::ManagerCore run("held://disk/run", {.keep_last = 2});
  restore_number(run, 1);
  save_step(run, 2);
  auto again = std::async(std::launch::async, [&] { save_step(run, 3, {}, 33); });
  EXPECT_EQ(again.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  disk->release();
  again.get();
  run.close();
  EXPECT_EQ(number_at("held://disk/run/3"), 33);
  register_file_system("held", nullptr);
}

TEST(Writers, ASaveWhoseNewDirectoryIsClearedAwayMeetsAConflict) {
  const auto disk = FragileFileSystem::mount("live");
  disk->before = [once = true](auto, const std::string& path) mutable {
    if (path.ends_with(".safetensors") && std::exchange(once, false))
      throw NotFoundError("no such directory");
  };
  EXPECT_FAILS(numbered_state(1)->save("live://disk/x"), ConflictError, "another writer");
}

}  // namespace
}  // namespace torchcairn::test
