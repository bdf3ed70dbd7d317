// Saves to an object store without conditions, with a late request or a rival at every moment.
#include "core/lagging_bucket.h"
#include "core/runs.h"
#include "format/names.h"
#include "format/removal.h"
#include "interop/convert/staging.h"
#include "save/save_stages.h"

namespace torchcairn::test {
namespace {

using ::testing::ElementsAre;
using ::testing::SizeIs;

constexpr const char* kPath = "bucket://disk/x";
constexpr const char* kRun = "bucket://disk/run";

struct Store {
  std::shared_ptr<FragileFileSystem> disk = FragileFileSystem::mount("model");
  std::shared_ptr<LaggingBucket> bucket = LaggingBucket::mount(*disk);
  Warnings quiet;
};

// As another process would, with no queue of this one's to wait in.
bool try_to_save(const std::string& path, int32_t number) {
  const auto state = numbered_state(number);
  KnownPlans plans;
  const auto failure = Failure::of(
      [&] { write_and_commit(plan_save({path, state->saving(), {.io = {.threads = 1}}}, plans)); });
  EXPECT_TRUE(!failure || failure->kind == ErrorKind::kConflict) << failure->message();
  return !failure;
}

// Each request of `story` in turn arrives again at its end.
void with_each_request_again(const std::function<void()>& story,
                             const std::function<void()>& check) {
  for (size_t late = 0, count = 1; late < count && !::testing::Test::HasFailure(); ++late) {
    const Store store;
    std::vector<LaggingBucket::Request> requests;
    store.bucket->after = [&](const auto& request) { requests.push_back(request); };
    story();
    count = requests.size();
    SCOPED_TRACE(
        formatted("{} {}", requests[late].contents ? "put" : "delete", requests[late].path));
    store.bucket->carry_out(requests[late]);
    check();
  }
}

// `interruption` runs before each request of `work` in turn.
void at_each_moment(const std::function<void()>& prepare, const std::function<void()>& work,
                    const std::function<void()>& interruption, const std::function<void()>& check) {
  for (int moment = 0; !::testing::Test::HasFailure(); ++moment) {
    SCOPED_TRACE(formatted("moment {}", moment));
    const Store store;
    prepare();
    int count = 0;
    store.disk->before = [&](auto, auto&) {
      if (count++ == moment) interruption();
    };
    work();
    store.disk->before = [](auto, auto&) {};
    if (count <= moment) return;
    check();
  }
}

// What an earlier release has saved, and a copy from a disk, has no receipt.
void save_without_receipt(int32_t number) { numbered_state(number)->save("model://disk/x"); }

TEST(LateRequest, LeavesTheLastSaveOfAPath) {
  const auto story = [] {
    save_without_receipt(1);
    numbered_state(2)->save(kPath);
    delete_checkpoint(Location::resolve(kPath));
    for (const int32_t number : {3, 4}) numbered_state(number)->save(kPath);
  };
  with_each_request_again(story, [] {
    EXPECT_EQ(number_at(kPath), 4);
    remove_strays(Location::resolve(kPath));
    EXPECT_EQ(number_at(kPath), 4);
    numbered_state(5)->save(kPath);
    EXPECT_EQ(number_at(kPath), 5);
  });
}

TEST(LateRequest, UndoesNoRollbackAndNoMetricAndBringsNoStepBack) {
  const auto story = [] {
    ManagerCore run(kRun, {.keep_last = 2, .keep_best = 1, .metric = "loss", .background = false});
    for (const int32_t step : {1, 2, 9}) save_step(run, step, {{"loss", 5 + step}});
    restore_number(run, 1);
    save_step(run, 2, {}, 22);
    run.step_is_due(2, false, {{"loss", 1}});  // It adds them to the step.
    for (const int32_t step : {3, 4}) save_step(run, step);
  };
  with_each_request_again(story, [] {
    ManagerCore run(kRun, {.background = false});
    EXPECT_THAT(run.history().steps(), ElementsAre(2, 3, 4));
    EXPECT_EQ(run.best().step, 2);
    EXPECT_EQ(number_at(run.path(2)), 22);
    EXPECT_EQ(restore_number(run), 4);
    EXPECT_TRUE(save_step(run, 5));
  });
}

// All requests of step 9 come again, once it has been deleted.
TEST(LateRequest, BringsBackNoStepThatTheRunHasLeftBehind) {
  for (const bool overwrites : {false, true}) {
    const Store store;
    std::vector<LaggingBucket::Request> late;
    std::optional<ManagerCore> run(
        std::in_place, kRun, ManagerOptions{.keep_last = 1, .keep_period = 2, .background = false});
    save_step(*run, 2);
    store.bucket->after = [&](const auto& request) { late.push_back(request); };
    save_step(*run, 9);
    store.bucket->after = [](auto&) {};
    save_step(*run, 11);
    run.emplace(kRun, ManagerOptions{.keep_last = 1, .overwrite = overwrites, .background = false});
    if (!overwrites) restore_number(*run, 2);
    save_step(*run, 3);
    for (const auto& request : late) store.bucket->carry_out(request);
    EXPECT_EQ(number_at("bucket://disk/run/9"), 9);
    ManagerCore reader(kRun, {.read_only = true});
    EXPECT_EQ(restore_number(reader), 3);
    for (const int32_t step : {4, 9, 12}) EXPECT_TRUE(save_step(*run, step, {}, 100 + step));
    EXPECT_EQ(restore_number(reader), 112);
  }
}

TEST(RivalOnABucket, LeavesItsOwnWeightsAtTheTop) {
  const auto save = [](int32_t number) {
    const auto state = numbered_state(number);
    KnownPlans plans;
    const SaveOptions options{.io = {.threads = 1}, .safetensors = {{"model.safetensors", ""}}};
    const auto failure =
        Failure::of([&] { write_and_commit(plan_save({kPath, state->saving(), options}, plans)); });
    EXPECT_TRUE(!failure || failure->kind == ErrorKind::kConflict) << failure->message();
  };
  at_each_moment(
      [&] { save(1); }, [&] { save(2); }, [&] { save(3); },
      [] { EXPECT_EQ(number_at("bucket://disk/x/model.safetensors"), number_at(kPath)); });
}

TEST(RivalOnABucket, LeavesAWholeCheckpointThatACopyHasToo) {
  for (const bool has_receipt : {false, true}) {
    bool has_saved = false;
    at_each_moment([&] { has_receipt ? numbered_state(1)->save(kPath) : save_without_receipt(1); },
                   [&] { has_saved = try_to_save(kPath, 2); },
                   [] { EXPECT_TRUE(try_to_save(kPath, 3)); },
                   [&] {
                     EXPECT_TRUE(number_at(kPath) == 3 || (has_saved && number_at(kPath) == 2));
                     EXPECT_EQ(number_at("model://disk/x"), number_at(kPath));
                   });
  }
}

TEST(RivalOnABucket, ThatOnlyClearsUpCostsNoCheckpoint) {
  bool has_saved = false;
  at_each_moment([] { save_without_receipt(1); }, [&] { has_saved = try_to_save(kPath, 2); },
                 [] { remove_strays(Location::resolve(kPath)); },
                 [&] {
                   EXPECT_TRUE(number_at(kPath) == 2 || (!has_saved && number_at(kPath) == 1));
                   EXPECT_EQ(number_at("model://disk/x"), number_at(kPath));
                 });
}

// The writer puts its receipt and manifest.pb, and finds itself whole, just as the rival has
// decided to remove it.
TEST(RivalOnABucket, ThatRemovesASaveAsItCommitsLeavesNoDamagedStep) {
  const Store store;
  std::vector<LaggingBucket::Request> requests;
  store.bucket->after = [&](const auto& request) { requests.push_back(request); };
  ASSERT_TRUE(try_to_save("bucket://disk/run/1", 1));
  store.bucket->after = [](auto&) {};
  for (const auto& file : store.disk->files()) store.disk->set_object(file.first, std::nullopt);
  const auto commit = std::ranges::find_if(requests, [](const auto& it) {
    return Receipt::named(Location::resolve(it.path).name()).has_value();
  });
  const auto carry_out = [&](const auto& request) { store.bucket->carry_out(request); };
  std::for_each(requests.begin(), commit, carry_out);
  bool has_committed = false;
  store.disk->before = [&](std::string_view operation, auto&) {
    if (operation == "delete" && !std::exchange(has_committed, true))
      std::for_each(commit, commit + 2, carry_out);
  };

  remove_strays(Location::resolve(kRun) / "1");

  store.disk->before = [](auto, auto&) {};
  EXPECT_TRUE(has_committed);
  EXPECT_THAT(store.disk->files(), SizeIs(0));
  ManagerCore run(kRun, {});
  EXPECT_EQ(restore_number(run), kNothing);
}

TEST(RivalOnABucket, ThatHasRemovedASaveIsNoticedThoughTheMarkerComesAgain) {
  bool has_saved = false;
  const auto clear_up_before_a_late_marker = [] {
    const Location directory = Location::resolve(kPath);
    for (const FileInfo& removed : remove_strays(directory)) {
      if (removed.name.ends_with(".pending")) write_file(directory / removed.name, "");
    }
  };
  at_each_moment([] { numbered_state(1)->save(kPath); }, [&] { has_saved = try_to_save(kPath, 2); },
                 clear_up_before_a_late_marker,
                 [&] { EXPECT_EQ(number_at(kPath), has_saved ? 2 : 1); });
}

// The writer is overtaken just before its receipt. As it then clears up, one of its puts comes
// again.
TEST(RivalOnABucket, KeepsItsCheckpointWhateverComesBackOfTheSaveThatItHasRemoved) {
  for (const std::string_view late : {".safetensors", "/commit-"}) {
    const Store store;
    std::optional<LaggingBucket::Request> repeated;
    bool is_overtaken = false;
    bool is_overtaking = false;
    store.disk->before = [&](std::string_view, const std::string& path) {
      if (path.find("/commit-") == std::string::npos || std::exchange(is_overtaken, true)) return;
      is_overtaking = true;
      EXPECT_TRUE(try_to_save(kPath, 2));
      is_overtaking = false;
    };
    store.bucket->after = [&](const LaggingBucket::Request& request) {
      if (is_overtaking) return;
      if (request.contents && request.path.find(late) != std::string::npos) repeated = request;
      if (!request.contents && repeated) store.bucket->carry_out(*repeated);
    };
    EXPECT_FALSE(try_to_save(kPath, 1));
    EXPECT_EQ(number_at(kPath), 2) << late;
    EXPECT_EQ(number_at("model://disk/x"), 2) << late;
  }
}

TEST(RivalOnABucket, NeverReplacesAStepBehindItsWritersBack) {
  std::array<bool, 2> has_won{};
  std::array<std::optional<torchcairn::Run>, 2> runs;
  const auto write = [&](size_t writer) {
    const auto state = numbered_state(static_cast<int32_t>(writer));
    const auto target = runs.at(writer)->tier_for_saving().target_for({{.step = 5}});
    KnownPlans plans;
    has_won.at(writer) = !Failure::of([&] {
      write_and_commit(
          plan_save({.path = kRun, .describe = state->saving(), .target = target}, plans));
    });
  };
  const auto open_both = [&] {
    for (auto& run : runs) run.emplace(Location::resolve(kRun), ManagerOptions());
  };
  at_each_moment(
      open_both, [&] { write(0); }, [&] { write(1); },
      [&] {
        EXPECT_FALSE(has_won[0] && has_won[1]);
        for (const int32_t writer : {0, 1}) {
          if (!has_won.at(writer)) continue;
          EXPECT_EQ(number_at("bucket://disk/run/5"), writer);
        }
      });
}

TEST(Bucket, TakesACopyOverItsOwnCheckpointUnlessThatMayBeLateRequests) {
  const Store store;
  numbered_state(1)->save(kPath);
  const auto backup = store.disk->files();
  numbered_state(2)->save(kPath);
  for (const auto& [path, contents] : backup) store.disk->set_object(path, contents);
  EXPECT_FAILS(number_at(kPath), ConflictError, "two whole saves");
  EXPECT_FAILS(remove_strays(Location::resolve(kPath)), ConflictError, "two whole saves");
  store.disk->set_object("model://disk/x/manifest.pb", std::nullopt);
  EXPECT_EQ(number_at(kPath), 2);
  numbered_state(3)->save("model://disk/local");
  copy_checkpoint("model://disk/local", kPath);
  EXPECT_EQ(number_at(kPath), 3);
}

TEST(Bucket, TakesNoFinishedSaveForOneUnderWayBecauseItsMarkerCameLate) {
  const Store store;
  std::vector<LaggingBucket::Request> late;
  store.bucket->after = [&](const auto& request) { late.push_back(request); };
  numbered_state(1)->save(kPath);
  const size_t second_marker = late.size();
  numbered_state(2)->save(kPath);
  late.resize(second_marker + 1);
  for (const auto& request : late) {
    if (request.path.find(kReceiptPrefix) == std::string::npos) store.bucket->carry_out(request);
  }
  EXPECT_FAILS(number_at(kPath), ConflictError, "two whole saves");
}

TEST(Bucket, StartsAfreshAfterACrashInTheFirstSaveButNotBesideACopyThatIsArriving) {
  std::map<std::string, std::string> at_crash;
  for (int moment = 0, count = 1; moment < count; ++moment) {
    const Store store;
    count = 0;
    store.disk->before = [&](auto, auto&) {
      if (count++ == moment) at_crash = store.disk->files();
    };
    ManagerCore first(kRun, {.background = false, .save = {.io = {.threads = 1}}});
    save_step(first, 1);
    store.disk->before = [](auto, auto&) {};
    for (const auto& file : store.disk->files()) store.disk->set_object(file.first, std::nullopt);
    for (const auto& [path, contents] : at_crash) store.disk->set_object(path, contents);
    ManagerCore next(kRun, {.keep_last = 1, .background = false});
    EXPECT_THAT(restore_number(next), ::testing::AnyOf(kNothing, 1));
    save_step(next, 2);
    EXPECT_THAT(store.disk->files(), SizeIs(3)) << moment;
  }
  const Store store;
  numbered_state(1)->save("model://disk/run/1");
  store.disk->set_object("model://disk/run/1/manifest.pb", std::nullopt);
  ManagerCore run(kRun, {});
  EXPECT_FAILS(restore_number(run), AlreadyExistsError, "has data but no manifest");
}

TEST(Bucket, LetsOneConversionAtATimeHaveAName) {
  const Store store;
  const Location directory = Location::resolve(kPath);
  {
    Staging first(directory, {"config.json", "a"});
    EXPECT_FAILS(Staging(directory, {"config.json", "b"}), ConflictError, "another conversion");
    Staging beside(directory, {"c"});
    for (const size_t file : {0, 1}) write_file(first.file(file), "first");
    first.publish();
  }
  EXPECT_FAILS(Staging(directory, {"a"}), AlreadyExistsError, "replaces nothing");
  EXPECT_THAT(store.disk->files(), SizeIs(2));
}

}  // namespace
}  // namespace torchcairn::test
