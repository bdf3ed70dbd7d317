// The node tier under failing and slow storage. run_model_test.cc has losses and rollbacks.
#include <atomic>

#include "core/fragile_file_system.h"
#include "core/node_jobs.h"

namespace torchcairn::test {
namespace {

using ::testing::ElementsAre;

class NodeTierTest : public ::testing::Test {
 protected:
  static std::vector<std::string> nodes(const std::string& letters) {
    std::vector<std::string> paths;
    for (const char letter : letters) paths.push_back(formatted("local://disk/{}", letter));
    return paths;
  }
  static void job(const std::string& letters, const ManagerOptions& options,
                  const std::function<void(NodeRank&)>& work) {
    run_job(kMain, nodes(letters), options, work);
  }
  static std::vector<int64_t> persisted() {
    return History::scan(Location::resolve(kMain)).steps();
  }

  static constexpr const char* kMain = "far://disk/run";
  std::shared_ptr<FragileFileSystem> main_ = FragileFileSystem::mount("far");
  std::shared_ptr<FragileFileSystem> local_ = FragileFileSystem::mount("local");
  Warnings warnings_;
};

TEST_F(NodeTierTest, EachFileIsOnAsManyNodesAsAskedHoweverRanksShareThem) {
  for (const int copies : {1, 2, 3}) {
    job("abac", {.overwrite = true, .copies = copies, .persist_every = 100}, [](NodeRank& it) {
      for (int step = 1; step <= 3; ++step) it.save(step);
      it.run.wait();
    });
    std::map<std::string, int> counts;
    for (const std::string& node : nodes("abc")) {
      ASSERT_EQ(steps_on(node).size(), 1) << "only the newest step stays";
      for (const FileInfo& file : steps_on(node)[0].list()) ++counts[file.name];
    }
    EXPECT_EQ(counts.extract("manifest.pb").mapped(), 3);
    EXPECT_THAT(std::vector(std::views::values(counts).begin(), std::views::values(counts).end()),
                ElementsAre(copies, copies, copies, copies));
  }
}

TEST_F(NodeTierTest, ASlowMainDirectoryHoldsUpOnlyTheSaveBeyondTheBacklog) {
  std::atomic<bool> is_open = false;
  main_->delay = [&](std::string_view operation, const std::string& path) {
    if (operation == "write" && path.ends_with(".safetensors")) is_open.wait(false);
  };
  job("ab", {.persist_every = 10}, [&](NodeRank& it) {
    for (int step = 10; step < 30; ++step) it.save(step);
    std::jthread opener([&] {
      if (it.rank != 0) return;
      EXPECT_LE(steps_on(nodes("a")[0]).size(), 4);
      sleep_unless_cancelled(0.1);
      is_open = true;
      is_open.notify_all();
    });
    it.save(30);
    EXPECT_TRUE(is_open);
    it.save(31);
    it.run.close();
  });
  EXPECT_THAT(persisted(), ElementsAre(10, 20, 30, 31));
  EXPECT_EQ(steps_on(nodes("b")[0]).size(), 1);
}

// Whether it is the node's own file, a peer's copy or the manifest that finds no room.
TEST_F(NodeTierTest, AFullNodeFailsTheSaveOnAllRanksAndLosesNothing) {
  for (const std::string ending : {"-1-0.safetensors", "-0-0.safetensors", "manifest.pb"}) {
    local_->before = [&](std::string_view operation, const std::string& path) {
      if (operation == "write" && path.starts_with(nodes("b")[0]) && path.ends_with(ending) &&
          path.find("/2.") != std::string::npos)
        throw StorageError("no space left");
    };
    job("abc", {.overwrite = true, .persist_every = 100}, [](NodeRank& it) {
      it.save(1);
      it.save(2);
      EXPECT_FAILS(it.run.wait(), StorageError, "rank 1: no space left");
      EXPECT_EQ(it.restore(), 1);
      it.save(2);
      EXPECT_FAILS(it.run.close(), StorageError, "no space left");
    });
    EXPECT_THAT(persisted(), ElementsAre(1));
    for (const std::string& node : nodes("abc")) EXPECT_EQ(steps_on(node).size(), 1);
  }
}

TEST_F(NodeTierTest, AFailedCopyIsRaisedOnceOnAllRanksAndTheNextStepMakesUpForIt) {
  main_->before = [&](std::string_view operation, const std::string& path) {
    if (operation == "write" && path.find("/10/") != std::string::npos) throw StorageError("down");
  };
  job("ab", {.background = false, .persist_every = 10}, [](NodeRank& it) {
    it.save(10);
    it.run.history();
    it.save(11);
    EXPECT_FAILS(it.save(12), StorageError, "step 10 did not reach");
    it.save(12);
    it.save(13);
    it.run.wait();
  });
  EXPECT_THAT(persisted(), ElementsAre(12));
}

TEST_F(NodeTierTest, ADamagedCopyNeverReachesTheMainDirectory) {
  for (const std::string damaged : {"a", "b", "ab"}) {
    job("ab", {.overwrite = true, .background = false, .persist_every = 10}, [&](NodeRank& it) {
      it.save(0);
      it.run.wait();
      it.save(1);
      for (const std::string& node : it.rank == 0 ? nodes(damaged) : nodes("")) {
        for (const FileInfo& file : steps_on(node).at(0).list()) {
          if (file.name != "manifest.pb") flip_byte(steps_on(node)[0] / file.name, 20);
        }
      }
      if (damaged.size() == 1) it.run.close();
      if (damaged.size() == 2) {
        EXPECT_FAILS(it.run.close(), CorruptionError, "on every node");
      }
    });
    EXPECT_EQ(persisted().size(), damaged.size() == 1 ? 2 : 1);
    if (damaged.size() == 1) verify_checkpoint(opener_for(std::string(kMain) + "/1"), {});
  }
}

TEST_F(NodeTierTest, AManagerWithoutNodesAbandonsTheirStepsOnlyIfItIsToldTo) {
  job("ab", {.background = false, .persist_every = 2}, [](NodeRank& it) {
    for (int step : {2, 3}) it.save(step);
    it.run.wait();
  });
  job("ab", {.background = false, .persist_every = 100}, [](NodeRank& it) {
    it.restore();
    it.save(9);
  });
  {
    NodeRank plain{0, 1, {kMain, {.background = false}}};
    EXPECT_FAILS(plain.restore(), AlreadyExistsError, "may have newer steps on its nodes");
    EXPECT_FAILS(plain.save(4), AlreadyExistsError, "call restore(2)");
    EXPECT_EQ(plain.restore(2), 2);
    plain.save(4);
    EXPECT_FALSE((Location::resolve(kMain) / "nodes.pb").stat());
  }
  job("ab", {}, [](NodeRank& it) { EXPECT_EQ(it.restore(), 4); });
}

TEST_F(NodeTierTest, TheSecondOfTwoLivesToSaveIsRefused) {
  const auto life = [](const std::string& node) {
    return ManagerOptions{
        .background = false, .node_directory = nodes(node)[0], .persist_every = 9};
  };
  NodeRank first{0, 1, {kMain, life("a")}};
  NodeRank second{0, 1, {kMain, life("a")}};
  first.save(1);
  first.run.wait();
  EXPECT_FAILS(second.save(1, 50), ConflictError, "another writer");
  EXPECT_EQ(second.restore(), 1);
  second.save(2);
  first.save(9, 60);
  EXPECT_FAILS(first.run.wait(), ConflictError, "another writer");
  EXPECT_EQ(second.restore(), 2);
}

}  // namespace
}  // namespace torchcairn::test
