// The code in docs/guides/cpp.md. test_manuals.py checks that the page has no other.
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <thread>

#include "models.h"
#include "support.h"
#include "torchcairn/torchcairn.h"

namespace {

using ::testing::ElementsAre;
using torchcairn::test::same_weights;
using torchcairn::test::small_model;

class Manual : public ::testing::Test {
 protected:
  void train_step() { torchcairn::test::train(model, optimizer, 0, 1); }

  torchcairn::test::TempDirectory temporary;
  std::string path = temporary / "checkpoint";
  std::string directory = temporary / "run";
  torch::nn::Sequential model = small_model(0);
  torch::optim::AdamW optimizer{model->parameters()};
};

TEST_F(Manual, SavesAndRestores) {
  int epoch = 0;
  const torchcairn::State state = {{"model", model}, {"optimizer", optimizer}, {"epoch", &epoch}};

  torchcairn::save(path, state);
  train_step();
  ++epoch;
  torchcairn::restore(path, state);

  EXPECT_EQ(epoch, 0);
  EXPECT_TRUE(same_weights(model, small_model(0)));
}

TEST_F(Manual, PassesOptionsAndReads) {
  torchcairn::save(path, {{"model", model}, {"optimizer", optimizer}, {"epoch", 3}},
                   {.metadata = torchcairn::Value::dict({{"commit", "4f2a"}}),
                    .assets = {{"vocabulary.txt", torchcairn::Asset::bytes("a b c")}}});

  const torchcairn::Status status =
      torchcairn::restore(path, {{"encoder", model}},
                          {.strict = false, .select = {"model"}, .rename = {{"model", "encoder"}}});

  const torchcairn::State saved = torchcairn::load(path);
  const torch::Tensor weight = saved["model"]["0.weight"].tensor();
  const int epoch = saved["epoch"].as<int>();

  const torchcairn::State biases = torchcairn::load(path, {.select = {"model.*.bias"}});
  const torch::Tensor rows = torchcairn::open(path).tensor("model.0.weight").slice(0, 2, 4).read();

  EXPECT_EQ(biases["model"].items().size(), 3);
  EXPECT_TRUE(rows.equal(weight.slice(0, 2, 4)));
  EXPECT_TRUE(status.is_complete());
  EXPECT_TRUE(weight.equal(model->parameters()[0]));
  EXPECT_EQ(epoch, 3);
  EXPECT_EQ(torchcairn::inspect(path).metadata["commit"].as_string(), "4f2a");
  EXPECT_EQ(torchcairn::load_asset(path, "vocabulary.txt"), "a b c");
  EXPECT_TRUE(torchcairn::load_inference(path)["0.weight"].tensor().equal(weight));
}

TEST_F(Manual, SavesInTheBackground) {
  const torchcairn::SaveHandle handle = torchcairn::save_async(path, model);
  train_step();
  handle.wait();

  EXPECT_TRUE(handle.done());
  torchcairn::restore(path, model);
  EXPECT_TRUE(same_weights(model, small_model(0)));
}

struct ReplayBuffer : torchcairn::Stateful {
  std::vector<torch::Tensor> frames;

  torchcairn::State state_dict() const override { return {{"frames", frames}}; }

  void load_state_dict(const torchcairn::State& saved) override {
    frames = saved["frames"].as<std::vector<torch::Tensor>>();
  }
};

TEST_F(Manual, TakesTypesOfYourOwn) {
  ReplayBuffer full;
  ReplayBuffer empty;
  full.frames = {torch::ones(2), torch::zeros(3)};
  torchcairn::save(path, {{"buffer", full}});
  torchcairn::restore(path, {{"buffer", empty}});
  EXPECT_TRUE(std::ranges::equal(empty.frames, full.frames, at::equal));
}

TEST_F(Manual, ManagesARun) {
  const torchcairn::State state = {{"model", model}, {"optimizer", optimizer}};
  int steps_run = 0;
  const auto validate = [&] { return std::abs(++steps_run - 12); };
  for (int life = 0; life < 2; ++life) {
    torchcairn::Manager manager(
        directory, state, {.keep_last = 2, .keep_best = 1, .metric = "loss", .every_steps = 10});
    for (int64_t step = manager.restore().value_or(0) + 1; step <= 50; ++step) {
      train_step();
      manager.save(step, {{"loss", validate()}});
    }
    manager.close();

    EXPECT_THAT(manager.steps(), ElementsAre(10, 40, 50));
    EXPECT_EQ(manager.best_step(), 10);
    EXPECT_EQ(manager.best_metric(), 2);
  }
  EXPECT_EQ(steps_run, 50);

  EXPECT_EQ(torchcairn::inspect(torchcairn::find_step(directory, "best")).step, 10);

  const torch::nn::Sequential other = small_model(1);
  const torchcairn::WarmStart start = torchcairn::warm_start(directory, other);
  EXPECT_EQ(start.epoch, 50);
  EXPECT_TRUE(same_weights(model, other));
}

TEST_F(Manual, SavesShardsOfSeveralRanks) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const auto run_rank = [&](int rank) {
    const torch::Tensor rows = torch::full({50, 8}, rank);
    int cursor = 10 * rank;

    const auto group = torchcairn::store_group(store, rank, 2);
    const auto layout = torchcairn::Layout::parse("[Shard(0)] on dp=2");
    const torchcairn::State state = {{"table", torchcairn::sharded(rows, {{100, 8}, layout, rank})},
                                     {"cursor", torchcairn::per_rank(&cursor)}};
    torchcairn::save(path, state, {.group = group});
    torchcairn::restore(path, state, {.group = group});

    EXPECT_EQ(cursor, 10 * rank);
  };
  std::thread other(run_rank, 1);
  run_rank(0);
  other.join();

  const torchcairn::State saved = torchcairn::load(path);
  EXPECT_EQ(saved["table"].tensor().sum().item<int>(), 400);
  EXPECT_EQ(saved["cursor"][1].as<int>(), 10);
}

}  // namespace
