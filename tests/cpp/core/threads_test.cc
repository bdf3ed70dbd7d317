// Threads that meet each other. These say most under `./dev test-threads`.
#include "base/text.h"
#include "core/host_state.h"
#include "training/manager_core.h"

namespace torchcairn::test {
namespace {

void on_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back([&, i] { EXPECT_NO_THROW(work(i)); });
}

// Large enough for several files, so that the engine's threads all have work.
std::unique_ptr<HostState> large_state(int32_t number) {
  auto state = numbered_state(number);
  for (int i = 0; i < 4; ++i)
    state->add(formatted("large{}", i), Shape{600, 1000}, i == 0 ? number : 0);
  return state;
}

TEST(Threads, SaveWaitAndReadOnePath) {
  const TempDirectory directory;
  const std::string path = directory / "x";
  numbered_state(0)->save(path);
  on_threads(4, [&](int thread) {
    for (int round = 0; round < 10; ++round) {
      const auto state = numbered_state(round);
      if (thread == 0) state->save(path);
      if (thread == 1) {
        const auto save = save_in_background({path, state->saving()});
        on_threads(2, [&](int) { save->wait(); });
      }
      if (thread == 2) verify_checkpoint(opener_for(path), {});
      if (thread != 3) continue;
      set_log_callback([lines = 0](auto, auto&) mutable { ++lines; });
      register_file_system("spare", round % 2 == 0 ? local_file_system() : nullptr);
      finish_background_saves();
    }
  });
  set_log_callback(nullptr);
  EXPECT_EQ(number_at(path), 9);
}

TEST(Threads, RanksRunAManagerInTheBackground) {
  const TempDirectory directory;
  ThreadRanks ranks(3);
  ranks.run([&](int, const auto& group) {
    std::atomic<uint64_t> bytes = 0;
    const IoOptions io{.threads = 3, .progress = [&](uint64_t more) { bytes += more; }};
    torchcairn::ManagerCore run(directory / "run",
                                {.keep_last = 2,
                                 .every_seconds = 1e-9,
                                 .reuse = true,
                                 .save = {.group = group, .overlap = true, .io = io}});
    for (int32_t step = 1; step <= 4; ++step) {
      const auto state = large_state(step);
      ASSERT_TRUE(run.step_is_due(step, false));
      run.save(state->saving(), {}, {});
      History::scan(*run.directory());
      run.in_flight()->wait_for_snapshot();
    }
    const auto state = large_state(0);
    run.restore(std::nullopt, state->restoring(), {.options = {.broadcast = true}});
    EXPECT_TRUE(*state == *large_state(4));
    EXPECT_GT(bytes, 0);
  });
  EXPECT_THAT(ranks.store, ::testing::IsEmpty());
}

TEST(Threads, ASaveThatIsCancelledLeavesTheOldCheckpoint) {
  const TempDirectory directory;
  numbered_state(1)->save(directory / "x");
  const auto state = large_state(2);
  std::atomic<bool> writing = false;
  std::atomic<bool> cancelled = false;
  const auto hold = [&](uint64_t) {
    writing = true;
    writing.notify_all();
    cancelled.wait(false);
  };
  const auto task =
      Task::start([&] { state->save(directory / "x", {.io = {.threads = 2, .progress = hold}}); });
  writing.wait(false);
  task->cancel();
  cancelled = true;
  cancelled.notify_all();
  EXPECT_THROW(task->get(), CancelledError);
  EXPECT_EQ(number_at(directory / "x"), 1);
}

}  // namespace
}  // namespace torchcairn::test
