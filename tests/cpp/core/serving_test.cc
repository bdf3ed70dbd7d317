// A follower's switching. It says most under `./dev test-threads`.
#include "core/following.h"
#include "core/runs.h"

namespace torchcairn::test {
namespace {

constexpr int64_t kLarge = 100'000;

struct Weights {
  explicit Weights(int32_t head_number = 0, int32_t body_number = 0)
      : head(state.add("head", Shape{4}, head_number)),
        body(state.add("body", Shape{kLarge}, body_number)) {}

  HostState state;
  Elements& head;
  Elements& body;
};

class Serving : public ::testing::Test {
 protected:
  void save(int32_t step, int32_t body_number) const {
    const Weights weights(step, body_number);
    weights.state.save(run_ + "/" + std::to_string(step));
  }

  void damage(int32_t step) const {
    for (const auto& file :
         std::filesystem::directory_iterator(run_ + "/" + std::to_string(step))) {
      std::string bytes = contents_of(file.path());
      bytes[bytes.size() / 2] ^= 1;
      if (file.path().filename() != "manifest.pb") set_contents(file.path(), bytes);
    }
  }

  bool refresh(Trigger trigger = Trigger::kAsked) {
    bytes_read_ = 0;
    return search(follower_, trigger, {}, [&](size_t copy, RestoreRequest& request) {
      before_reading_();
      follower_.read(copies_.at(copy).state.restoring(), request);
    });
  }

  // The step, and the numbers in the weights at both their ends.
  std::array<int64_t, 3> answer() {
    const auto [copy, step] = follower_.acquire();
    const Weights& weights = copies_.at(copy);
    const std::array<int64_t, 3> found = {step, weights.head[0], weights.body.back() - kLarge + 1};
    follower_.switchboard().release(copy);
    return found;
  }

  TempDirectory directory_;
  std::string run_ = directory_ / "run";
  std::atomic<uint64_t> bytes_read_ = 0;
  std::function<void()> before_reading_ = [] {};
  std::array<Weights, 2> copies_{Weights(), Weights()};
  FollowerCore follower_{run_, {.io = {.progress = [this](uint64_t n) { bytes_read_ += n; }}}};
};

using ::testing::ElementsAre;

TEST_F(Serving, RequestsSeeOneStepEach) {
  const Warnings warnings;
  save(0, 0);
  ASSERT_TRUE(refresh());
  std::vector<std::jthread> requests;
  for (int i = 0; i < 4; ++i) {
    requests.emplace_back([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(50))) {
        const auto [step, head, body] = answer();
        ASSERT_THAT((std::array{head, body}), ElementsAre(step, step / 3));
      }
    });
  }
  for (int32_t step = 1; step <= 60; ++step) {
    save(step, step / 3);
    if (step % 6 == 3) damage(step);
    EXPECT_EQ(refresh(), step % 6 != 3);
  }
  EXPECT_EQ(warnings.lines.size(), 10);
}

TEST_F(Serving, ReadsOnlyWhatHasChanged) {
  for (const auto& [step, body, is_read] : std::vector<std::tuple<int32_t, int32_t, bool>>{
           {1, 7, true}, {2, 7, false}, {3, 7, false}, {4, 8, true}, {5, 7, false}, {6, 9, true}}) {
    save(step, body);
    ASSERT_TRUE(refresh());
    EXPECT_EQ(bytes_read_, 4 * (4 + (is_read ? kLarge : 0))) << step;
    EXPECT_THAT(answer(), ElementsAre(step, step, body));
  }
}

TEST_F(Serving, AFailedReadIsNotTakenForWhatWasThereBefore) {
  const Warnings warnings;
  for (const int32_t step : {1, 2, 3}) {
    save(step, step);
    if (step == 3) damage(step);
    EXPECT_EQ(refresh(), step != 3);
  }
  save(4, 1);
  ASSERT_TRUE(refresh());
  EXPECT_TRUE(copies_[0].state == Weights(4, 1).state);
}

TEST_F(Serving, GoesBackOnlyOnceItHasSeenThatTheLaterStepsAreGone) {
  const Warnings warnings;
  save(1, 1);
  save(2, 2);
  ASSERT_TRUE(refresh());
  save(3, 3);
  before_reading_ = [&] {
    for (const char* step : {"/2", "/3"}) std::filesystem::remove_all(run_ + step);
  };
  EXPECT_FALSE(refresh());
  EXPECT_THAT(answer(), ElementsAre(2, 2, 2));
  EXPECT_TRUE(refresh());
  EXPECT_THAT(answer(), ElementsAre(1, 1, 1));
  EXPECT_THAT(warnings.lines, ElementsAre(::testing::HasSubstr("step 2 goes on serving")));
}

TEST_F(Serving, PollingTriesABadStepEverMoreSeldom) {
  const Warnings warnings;
  save(1, 1);
  damage(1);
  int tries = 0;
  before_reading_ = [&] { ++tries; };
  for (int look = 0; look < 100; ++look) EXPECT_FALSE(refresh(Trigger::kPoll));
  EXPECT_EQ(tries, 6);
  EXPECT_EQ(warnings.lines.size(), 1);
  EXPECT_FAILS(refresh(Trigger::kStart), CorruptionError, "can be served");
}

TEST(Switchboard, KeepsACopyUntilItsLastRequestHasEnded) {
  Switchboard board;
  EXPECT_FALSE(board.acquire());
  board.switch_to({0, 1});
  board.acquire();
  board.switch_to({1, 2});
  EXPECT_EQ(board.acquire().value_or(Switchboard::Serving()).step, 2);
  EXPECT_EQ(board.wait_for_spare(0), std::nullopt);
  board.release(0);
  EXPECT_EQ(board.wait_for_spare(0), 0);
}

}  // namespace
}  // namespace torchcairn::test
