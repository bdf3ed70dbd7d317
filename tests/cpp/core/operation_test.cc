// Rounds between ranks that fail, die, stall, freeze or give up.
#include <latch>

#include "base/text.h"
#include "core/host_state.h"

namespace torchcairn::test {
namespace {

using namespace std::chrono_literals;

// Counts a rank's requests, and can hold them as a frozen host does. Batches are single requests.
class WatchedGroup final : public Group {
 public:
  explicit WatchedGroup(std::shared_ptr<Group> inner) : inner_(std::move(inner)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  void set(const std::string& key, const std::string& value) override { use().set(key, value); }
  std::optional<std::string> get(const std::string& key) override { return use().get(key); }
  bool contains(const std::string& key) override { return use().contains(key); }
  void erase(const std::string& key) override { use().erase(key); }
  std::optional<std::vector<std::string>> get_all(const std::vector<std::string>& keys) override {
    return use().get_all(keys);
  }
  void set_all(const std::vector<std::string>& keys,
               const std::vector<std::string>& values) override {
    use().set_all(keys, values);
  }

  void thaw_into_failure() {
    is_dead_ = true;
    is_frozen = false;
    is_frozen.notify_all();
  }

  std::atomic<bool> is_frozen = false;
  std::atomic<int> requests = 0;

 private:
  Group& use() {
    is_frozen.wait(true);
    if (is_dead_) throw std::runtime_error("connection reset");
    ++requests;
    return *inner_;
  }

  std::shared_ptr<Group> inner_;
  std::atomic<bool> is_dead_ = false;
};

TEST(GroupOperation, AFailureOnOneRankIsRaisedOnAllWithItsKind) {
  ThreadRanks ranks(3);
  ranks.run([](int rank, const auto& group) {
    for (const int culprit : {0, 2}) {
      GroupOperation operation(group, "test", 60);
      EXPECT_EQ(operation.from_first(Round::kMore, [] { return Value(7); }), Value(7));
      const auto work = [&] {
        if (rank == culprit) throw StorageError("full");
      };
      EXPECT_FAILS(operation.all(Round::kLast, work), StorageError,
                   formatted("rank {}: full", culprit));
    }
  });
  EXPECT_THAT(ranks.store, ::testing::IsEmpty());
}

TEST(GroupOperation, ARankThatLeavesIsNamed) {
  ThreadRanks(3).run([](int rank, const auto& group) {
    GroupOperation operation(group, "test", 1);
    operation.all(Round::kMore, [] {});
    if (rank == 1) return;
    EXPECT_FAILS(operation.all(Round::kLast, [] {}), GroupError, "rank 1 did not finish the test");
  });
}

TEST(GroupOperation, TheKeysOfAnEarlierLifeConfuseNobody) {
  ThreadRanks ranks(2);
  ranks.store = {{"torchcairn/operation", "old"}, {"torchcairn/old/0/in/1", "\6rank 1: stale"}};
  ranks.run([&](int rank, const auto& group) {
    // Rank 1 joins the dead operation first.
    while (rank == 0 && group->get("torchcairn/old/0/in/1")->ends_with("stale"))
      std::this_thread::yield();
    EXPECT_EQ(GroupOperation(group, "test", 60).from_first(Round::kLast, [] { return Value(1); }),
              Value(1));
  });
  EXPECT_THAT(ranks.store, ::testing::IsEmpty());
}

TEST(GroupOperation, ARankThatFallsSilentIsNamedLongBeforeTheTimeout) {
  for (const int victim : {0, 2}) {
    ThreadRanks(3).run([&](int rank, const auto& group) {
      GroupOperation operation(group, "test", 600, 1);
      operation.all(Round::kMore, [] {});
      if (rank == victim) return;
      EXPECT_FAILS(operation.all(Round::kLast, [] {}), GroupError,
                   formatted("rank {} did not finish the test, and gave no sign of life", victim));
    });
  }
}

TEST(GroupOperation, ARankThatHasNotJoinedMayTakeUntilTheTimeout) {
  for (const int late : {0, 1}) {
    ThreadRanks ranks(2);
    ranks.store = {{"torchcairn/operation", "old"}, {"torchcairn/old/alive/0", "7 7"}};
    ranks.run([&](int rank, const auto& group) {
      if (rank == late) std::this_thread::sleep_for(2s);
      GroupOperation(group, "test", 600, 1).all(Round::kLast, [] {});
    });
  }
}

TEST(GroupOperation, ASlowRankThatGetsOnIsWaitedFor) {
  ThreadRanks ranks(3);
  ranks.run([&](int rank, const auto& group) {
    GroupOperation operation(group, "test", 1.5);
    for (const int slow : {1, 0}) {
      operation.all(slow == 0 ? Round::kLast : Round::kMore, [&] {
        parallel_for(rank == slow ? 30 : 0, 1, [](auto...) { std::this_thread::sleep_for(100ms); });
      });
    }
  });
  EXPECT_THAT(ranks.store, ::testing::IsEmpty());
}

TEST(GroupOperation, AStuckRankFailsTheRoundForItselfToo) {
  for (const int stuck : {0, 1}) {
    std::latch others_have_failed(2);
    ThreadRanks(3).run([&](int rank, const auto& group) {
      GroupOperation operation(group, "test", 1);
      operation.all(Round::kMore, [] {});
      const Exchange<Value, Value> steps{.offer =
                                             [&] {
                                               if (rank == stuck) others_have_failed.wait();
                                               return Value();
                                             },
                                         .decide =
                                             [] {
                                               ADD_FAILURE() << "it commits";
                                               return Value();
                                             }};
      EXPECT_FAILS(operation.exchange(Round::kLast, steps), GroupError,
                   formatted("rank {} is alive, but got no further", stuck));
      if (rank != stuck) others_have_failed.count_down();
    });
  }
}

TEST(GroupOperation, RankZeroFailsIfAnotherGaveUpWhileItDecided) {
  std::latch has_given_up(1);
  ThreadRanks(2).run([&](int rank, const auto& group) {
    GroupOperation operation(group, "test", 1);
    operation.all(Round::kMore, [] {});
    const auto decide = [&] {
      has_given_up.wait();
      return Value();
    };
    EXPECT_FAILS(operation.from_first(Round::kLast, decide), GroupError, "rank 0 is alive, but");
    if (rank == 1) has_given_up.count_down();
  });
}

TEST(GroupOperation, TheTimeoutAndCancellingHoldWhileTheStoreIsFrozen) {
  ThreadRanks(2).run([](int, const auto& inner) {
    const auto group = std::make_shared<WatchedGroup>(inner);
    group->is_frozen = true;
    EXPECT_FAILS(GroupOperation(group, "test", 1).all(Round::kLast, [] {}), GroupError,
                 "not answered");
    const auto task =
        Task::start([&] { GroupOperation(group, "test", 600).all(Round::kLast, [] {}); });
    task->cancel();
    EXPECT_THROW(task->get(), CancelledError);
    group->thaw_into_failure();
  });
}

TEST(GroupOperation, RankZeroMakesFarFewerRequestsThanThereAreRanks) {
  constexpr int kRanks = 200;
  std::latch arrived(kRanks - 1);
  ThreadRanks ranks(kRanks);
  ranks.run([&](int rank, const auto& inner) {
    const auto group = std::make_shared<WatchedGroup>(inner);
    GroupOperation operation(group, "test", 600, 600);
    operation.all(Round::kMore, [] {});
    const auto offer = [&] {
      if (rank != 0) arrived.count_down();
      arrived.wait();
      // Polling is not the subject, so rank 0 lets the messages come in.
      for (int other = 1; rank == 0 && other < kRanks; ++other) {
        while (!ranks.has_key_ending(formatted("/1/in/{}", other))) std::this_thread::yield();
      }
      group->requests = 0;
      return Value(rank);
    };
    const Value reply = operation.exchange<Value, Value>(
        Round::kMore, {.offer = offer, .reply_to = [](int to) { return Value(to); }});
    EXPECT_EQ(reply, Value(rank));
    EXPECT_TRUE(rank != 0 || group->requests < 20) << group->requests;
    operation.all(Round::kLast, [] {});
  });
  EXPECT_THAT(ranks.store, ::testing::IsEmpty());
}

TEST(GroupOperation, RecurringRoundsLeaveNoKeys) {
  ThreadRanks ranks(3);
  ranks.run([](int, const auto& group) {
    GroupOperation operation(group, "test", 60);
    for (int step = 0; step < 50; ++step)
      EXPECT_EQ(operation.from_first(Round::kRecurring, [&] { return Value(step); }), Value(step));
    operation.finish();
  });
  EXPECT_THAT(ranks.store, ::testing::IsEmpty());
}

}  // namespace
}  // namespace torchcairn::test
