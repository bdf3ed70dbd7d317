// Changing the weights of a model that is in use.
#include "api/models.h"
#include "support.h"
#include "torchcairn/torchcairn.h"

namespace torchcairn::test {
namespace {

TEST(Server, FollowsARun) {
  const TempDirectory run;
  torch::nn::Sequential trained = small_model(1);
  torch::optim::Adam optimizer(trained->parameters());
  Manager manager(run.path(), {{"model", trained}, {"optimizer", optimizer}}, {.keep_last = 1});

  Follower follower(run.path(), [] { return small_model(0); }, {.poll_seconds = 0.01});
  EXPECT_FAILS(follower.lease(), NotFoundError, "no step to serve yet");
  for (int64_t step = 1; step <= 3; ++step) {
    train(trained, optimizer, step, step + 1);
    manager.save(step);
    ASSERT_TRUE(follower.wait(step));
    const auto model = follower.lease();
    EXPECT_EQ(model.step(), step);
    EXPECT_EQ(model->size(), 4);
    EXPECT_TRUE(same_weights(*model, trained));
  }
  EXPECT_FAILS(Follower(run.path(), [&] { return trained; }), InvalidArgumentError, "share");
}

TEST(Server, ServesInEvaluationModeUnlessItIsToldNotTo) {
  for (const bool eval : {true, false}) {
    const TempDirectory run;
    const torch::nn::BatchNorm1d trained(2);
    Manager manager(run.path(), {{"model", trained}}, {.background = false});
    Follower follower(run.path(), [] { return torch::nn::BatchNorm1d(2); },
                      {.poll_seconds = std::nullopt, .eval = eval});
    for (int step = 1; step <= 4; ++step) {
      manager.save(step);
      follower.refresh();
      EXPECT_EQ(follower.lease()->is_training(), !eval);
      EXPECT_TRUE(follower.lease()->running_mean.equal(trained->running_mean));
      follower.lease()->forward(at::randn({4, 2}) + 5);
    }
  }
}

TEST(Server, TellsOfSwitchesErrorsAndWhatWasSavedBesideTheWeights) {
  const TempDirectory run;
  Manager manager(run.path(), {{"model", small_model(1)}}, {.keep_last = 1, .background = false});
  std::vector<int64_t> switches;
  const auto on_switch = [&](const ServedStep& step) {
    switches.push_back(step.step());
    if (step.step() == 4) throw std::runtime_error("the cache is full");
  };
  Follower follower(run.path(), [] { return small_model(0); },
                    {.poll_seconds = std::nullopt, .on_switch = on_switch});
  manager.save(1, {{"loss", 2}}, {.metadata = "first", .assets = {{"words", Asset::bytes("a b")}}});
  follower.refresh();
  manager.set_state({{"model", torch::nn::Linear(2, 2)}});
  manager.save(2);
  manager.wait();

  EXPECT_FALSE(follower.refresh());
  EXPECT_EQ(follower.last_error()->kind(), ErrorKind::kMismatch);
  EXPECT_EQ(follower.lease().metadata(), Value("first"));
  EXPECT_EQ(follower.lease().metrics().at("loss"), 2);
  EXPECT_EQ(follower.lease().asset("words"), "a b");
  EXPECT_FAILS(follower.lease().asset("other"), NotFoundError, "'other'");

  manager.set_state({{"model", small_model(2)}});
  manager.save(3);
  EXPECT_TRUE(follower.refresh() && !follower.last_error() && follower.lease().assets().empty());
  manager.save(4);
  EXPECT_TRUE(follower.refresh());
  EXPECT_THAT(follower.last_error()->what(), ::testing::HasSubstr("the cache is full"));
  EXPECT_THAT(switches, ::testing::ElementsAre(1, 3, 4));
}

TEST(Server, AppliesWhatWasLoaded) {
  const TempDirectory directory;
  torch::nn::Sequential saved = small_model(1);
  torch::optim::Adam optimizer(saved->parameters());
  train(saved, optimizer, 0, 2);
  save(directory / "x", {{"model", saved}, {"optimizer", optimizer}, {"rng", rng()}, {"epoch", 3}});
  const State weights = load_inference(directory / "x");
  const State whole = load(directory / "x");
  std::filesystem::remove_all(directory / "x");

  const torch::nn::Sequential served = small_model(2);
  restore_from(weights, served);
  EXPECT_TRUE(same_weights(served, saved));
  EXPECT_FAILS(restore_from(weights, torch::nn::Linear(2, 2)), MismatchError, "0.weight");

  torch::nn::Sequential resumed = small_model(3);
  torch::optim::Adam other(resumed->parameters());
  int epoch = 0;
  restore_from(whole,
               {{"model", resumed}, {"optimizer", other}, {"rng", rng()}, {"epoch", &epoch}});
  train(saved, optimizer, 2, 4);
  train(resumed, other, 2, 4);
  EXPECT_TRUE(same_weights(resumed, saved));
  EXPECT_EQ(epoch, 3);
}

// The step comes at once, in the middle of the snapshot.
void race_a_step(
    const std::function<std::unique_ptr<torch::optim::Optimizer>(const std::vector<at::Tensor>&)>&
        make,
    bool is_guarded, bool saves_optimizer) {
  const TempDirectory directory;
  const torch::nn::Linear model(2048, 2048);
  const auto optimizer = make(model->parameters());
  for (at::Tensor& parameter : model->parameters())
    parameter.mutable_grad() = at::ones_like(parameter);
  optimizer->step();
  const at::Tensor before = model->weight.detach().clone();
  State::Items items = {{"model", model}};
  if (saves_optimizer) items.emplace_back("optimizer", *optimizer);

  const SaveHandle handle = save_async(directory / "x", State::dict(items), {.overlap = true});
  is_guarded ? step(*optimizer) : optimizer->step();

  try {
    handle.wait();
    EXPECT_TRUE(at::equal(load(directory / "x")["model"]["weight"].tensor(), before));
  } catch (const ConflictError& error) {
    EXPECT_FALSE(is_guarded) << error.what();
  }
}

TEST(Overlap, AStepNeverGetsIntoTheCheckpoint) {
  namespace optim = torch::optim;
  for (const double momentum : {0.0, 0.9}) {
    const auto make = [&](const std::vector<at::Tensor>& parameters) {
      return std::make_unique<optim::SGD>(parameters, optim::SGDOptions(1).momentum(momentum));
    };
    race_a_step(make, true, true);
    race_a_step(make, false, true);
    race_a_step(make, false, false);
  }
  for (const bool is_guarded : {true, false}) {
    race_a_step([](const auto& all) { return std::make_unique<optim::Adam>(all); }, is_guarded,
                true);
  }
}

}  // namespace
}  // namespace torchcairn::test
