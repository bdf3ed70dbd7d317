// What a C++ trainer has beside stock modules and optimizers.
#include <torch/data/samplers/random.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <torch/optim/schedulers/step_lr.h>

#include <random>

#include "models.h"
#include "support.h"
#include "torchcairn/torchcairn.h"

namespace torchcairn::test {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

class Trainer : public ::testing::Test {
 protected:
  TempDirectory directory;
  std::string path = directory / "checkpoint";
};

template <typename Base>
struct Counting : Base {
  using Base::Base;

  void save(OutputArchive& archive) const override {
    Base::save(archive);
    if (count > 0) archive.write("count", c10::IValue(count));
  }

  void load(InputArchive& archive) override {
    Base::load(archive);
    if (c10::IValue value; archive.try_read("count", value)) count = value.toInt();
  }

  int64_t count = 0;
};

template <typename Head>
struct Net : nn::Module {
  explicit Net(uint64_t seed) : body(register_module("body", small_model(seed))) {}

  nn::Sequential body;
  std::shared_ptr<Head> head = register_module("head", std::make_shared<Head>(2, 2));
};

TEST_F(Trainer, WhatASubmoduleAddsToItsArchiveIsKept) {
  const Net<Counting<nn::LinearImpl>> model(0);
  const Net<Counting<nn::LinearImpl>> other(1);
  save(directory / "without", model);
  model.head->count = 5;
  save(path, model);

  const void* memory = other.head->weight.data_ptr();
  restore(path, other).assert_consumed();
  EXPECT_EQ(other.head->count, 5);
  EXPECT_TRUE(std::ranges::equal(model.parameters(), other.parameters(), at::equal));
  EXPECT_EQ(other.head->weight.data_ptr(), memory);

  const Net<nn::LinearImpl> stock(2);
  restore(path, stock).assert_consumed();
  EXPECT_EQ(load_inference(path).items().size(),
            load_inference(directory / "without").items().size());

  EXPECT_THAT([&] { restore(directory / "without", other); },
              testing::ThrowsMessage<MismatchError>(HasSubstr("1  _archive.added")));
}

// With its own state, and LibTorch's own way to write that.
struct SignDescent : optim::Optimizer {
  explicit SignDescent(const std::vector<at::Tensor>& parameters)
      : Optimizer(parameters, std::make_unique<optim::SGDOptions>(0.1)) {}

  at::Tensor step(LossClosure closure) override {
    at::Tensor loss = closure();
    const torch::NoGradGuard no_grad;
    for (const at::Tensor& parameter : param_groups()[0].params()) {
      auto& slots = state()[parameter.unsafeGetTensorImpl()];
      if (!slots)
        slots = std::make_unique<optim::SGDParamState>(
            optim::SGDParamState().momentum_buffer(at::zeros_like(parameter)));
      at::Tensor& sum = dynamic_cast<optim::SGDParamState&>(*slots).momentum_buffer();
      parameter.sub_(sum.add_(parameter.grad()).sign(), 0.01);
    }
    return loss;
  }

  void save(OutputArchive& archive) const override {
    optim::serialize<optim::SGDParamState, optim::SGDOptions>(archive, *this);
  }
  void load(InputArchive& archive) override {
    optim::serialize<optim::SGDParamState, optim::SGDOptions>(archive, *this);
  }
};

template <typename Optimizer>
void expect_exact_resume(const std::string& path, const auto& before_save,
                         const auto& after_restore) {
  nn::Sequential model = small_model(0);
  Optimizer optimizer(model->parameters());
  train(model, optimizer, 0, 3);
  before_save(optimizer);
  save(path, {{"model", model}, {"optimizer", optimizer}});
  train(model, optimizer, 3, 6);

  nn::Sequential other = small_model(1);
  Optimizer resumed(other->parameters());
  restore(path, {{"model", other}, {"optimizer", resumed}}).assert_consumed();
  after_restore(resumed);
  train(other, resumed, 3, 6);
  EXPECT_TRUE(same_weights(model, other));
}

TEST_F(Trainer, OwnOptimizersAndSubclassesResumeBitForBit) {
  const auto nothing = [](const auto&) {};
  expect_exact_resume<SignDescent>(path, nothing, nothing);
  expect_exact_resume<Counting<optim::AdamW>>(
      path, [](auto& optimizer) { optimizer.count = 7; },
      [](const auto& optimizer) { EXPECT_EQ(optimizer.count, 7); });
}

struct Entries {
  void save(OutputArchive& archive) const {
    for (const auto& [name, entry] : entries) archive.write(name, entry);
  }
  void load(InputArchive& archive) {
    for (const std::string& name : archive.keys()) archive.read(name, entries[name]);
  }

  std::map<std::string, c10::IValue> entries;
};

TEST_F(Trainer, AnArchivesEntriesKeepTheirTypes) {
  c10::Dict<int64_t, std::vector<double>> table;
  table.insert(3, std::vector{0.5});
  Entries saved{{{"none", {}},
                 {"flag", true},
                 {"text", "a.b"},
                 {"no_numbers", std::vector<int64_t>()},
                 {"numbers", std::vector{1.0, 2.0}},
                 {"tensors", std::vector{at::ones(1)}},
                 {"pair", std::tuple(1, "x")},
                 {"table", table}}};
  Entries restored;
  save(path, {{"object", saved}});
  restore(path, {{"object", restored}}).assert_consumed();
  ASSERT_EQ(restored.entries.size(), saved.entries.size());
  for (const auto& [name, entry] : saved.entries) {
    EXPECT_EQ(*restored.entries[name].type(), *entry.type()) << name;
    EXPECT_TRUE(restored.entries[name] == entry) << name;
  }

  saved.entries["where"] = c10::Device("cpu");
  EXPECT_FAILS(save(path, {{"object", saved}}), UnsupportedError, "'object.where'");
  save(path, {{"object", {{"flag", true}}}});
  EXPECT_FAILS(restore(path, {{"object", restored}}), MismatchError, "save() and load()");
}

struct Schedule {
  State state() {
    return {{"optimizer", optimizer}, {"steps", steps},   {"plateau", plateau},
            {"order", order},         {"engine", engine}, {"rng", rng()}};
  }

  std::vector<double> run(int count) {
    std::vector<double> seen;
    for (int i = 0; i < count; ++i) {
      steps.step();
      plateau.step(static_cast<float>(engine() % 100));
      if (order.index() == 9) order.reset();
      seen.push_back(static_cast<double>(order.next(1).value()[0]));
      seen.push_back(optimizer.param_groups()[0].options().get_lr());
    }
    return seen;
  }

  optim::SGD optimizer{std::vector{at::ones(1)}, 1.0};
  optim::StepLR steps{optimizer, 4, 0.9};
  optim::ReduceLROnPlateauScheduler plateau{
      optimizer, optim::ReduceLROnPlateauScheduler::min, 0.5, 2,
      0,         optim::ReduceLROnPlateauScheduler::abs, 2};
  torch::data::samplers::RandomSampler order{9};
  std::mt19937_64 engine{std::random_device()()};
};

TEST_F(Trainer, SchedulersSamplersAndEnginesGoOnFromEveryStep) {
  for (int done = 0; done < 12; ++done) {
    Schedule first;
    first.engine.seed(done);
    first.run(done);
    save(path, first.state());
    const std::vector<double> expected = first.run(15);
    Schedule second;
    restore(path, second.state()).assert_consumed();
    EXPECT_EQ(second.run(15), expected) << done;
  }
  std::minstd_rand other_kind(std::random_device{}());
  EXPECT_FAILS(restore(path, {{"engine", other_kind}}, {.select = {"engine"}}), MismatchError,
               "another kind");
}

struct Decay : optim::LRScheduler {
  using LRScheduler::LRScheduler;
  std::vector<double> get_lrs() override { return {rate /= 1 + step_count_}; }
  double rate = 1;
};

TEST_F(Trainer, ASchedulersOwnMembersAreListedOrRefused) {
  optim::SGD optimizer(std::vector{at::ones(1)}, 1.0);
  Decay saved(optimizer);
  Decay live(optimizer);
  for (int i = 0; i < 3; ++i) saved.step();
  EXPECT_FAILS(save(path, {{"it", saved}}), UnsupportedError, "'it': it is a scheduler");
  EXPECT_FAILS(save(path, static_cast<optim::LRScheduler&>(saved)), UnsupportedError, "counts_of");

  save(path, {{"counts", counts_of(saved)}, {"rate", &saved.rate}});
  restore(path, {{"counts", counts_of(live)}, {"rate", &live.rate}});
  EXPECT_EQ(live.get_lrs(), saved.get_lrs());

  optim::StepLR stock(optimizer, 3, 0.5);  // Earlier releases stored it as its count.
  restore(path, {{"counts", stock}}, {.select = {"counts"}});
  optimizer.param_groups()[0].options().set_lr(1);
  stock.step();
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 0.5);
}

struct Tied : nn::Module {
  explicit Tied(int way) {
    if (way == 0) second = first;
    if (way == 1) second->weight = second->register_parameter("again", first->weight);
    if (way == 2) second->weight.set_data(first->weight);
    if (way == 3) second->weight.set_data(first->weight.t());
    if (way == 4) second->weight = first->weight;
    register_module("first", first);
    register_module("second", second);
  }

  void step(optim::Optimizer& optimizer) {
    optimizer.step([&] {
      optimizer.zero_grad();
      const at::Tensor loss = second(first(at::ones({1, 2})).tanh()).square().sum();
      loss.backward();
      return loss;
    });
  }

  nn::Linear first{2, 2};
  nn::Linear second{2, 2};
};

TEST_F(Trainer, TiedParametersResumeBitForBitHoweverTheyWereTied) {
  for (const std::string name : {"Adam", "LBFGS"}) {
    for (int way = 0; way < 5; ++way) {
      if (name == "LBFGS" && way == 3) continue;  // It cannot step a transposed parameter.
      Tied model(way);
      Tied other(way);
      const auto optimizer = make_optimizer(name, model.parameters());
      const auto resumed = make_optimizer(name, other.parameters());
      if (auto* options =
              dynamic_cast<optim::LBFGSOptions*>(&optimizer->param_groups()[0].options()))
        options->max_iter(2).lr(0.01);
      model.step(*optimizer);
      save(path, {{"model", model}, {"optimizer", optimizer}});
      save(directory / "alone", optimizer);
      model.step(*optimizer);
      for (const bool is_alone : {false, false, true}) {
        restore(path, {{"model", other}, {"optimizer", resumed}});
        if (is_alone) restore(directory / "alone", resumed);
        other.step(*resumed);
        EXPECT_TRUE(std::ranges::equal(model.parameters(), other.parameters(), at::equal))
            << name << way;
      }
    }
  }
}

TEST_F(Trainer, ContainersByPointerFollowTheirChanges) {
  std::vector<at::Tensor> replay = {at::zeros(2)};
  std::map<std::string, at::Tensor> map;
  torch::OrderedDict<std::string, at::Tensor> ordered;
  const State state = {{"replay", &replay}, {"map", &map}, {"ordered", &ordered}};
  save(directory / "early", state);
  replay = {at::ones(2), at::Tensor(), at::ones(3)};
  map["a.b"] = at::ones(1);
  ordered.insert("z", at::ones(1));
  ordered.insert("a", at::zeros(1));
  save(path, state);

  const void* first = replay[0].data_ptr();
  restore(directory / "early", state).assert_consumed();
  EXPECT_TRUE(replay.size() == 1 && replay[0].data_ptr() == first && replay[0].equal(at::zeros(2)));
  EXPECT_TRUE(map.empty() && ordered.is_empty());
  restore(path, state).assert_consumed();
  EXPECT_TRUE(replay.size() == 3 && !replay[1].defined() && replay[2].equal(at::ones(3)));
  EXPECT_TRUE(map.at("a.b").equal(at::ones(1)));
  EXPECT_THAT(ordered.keys(), ElementsAre("z", "a"));
  EXPECT_FAILS(restore(path, {{"map", &replay}}, {.select = {"map"}}), MismatchError, "a list");
}

TEST_F(Trainer, AMapByValueIsRestoredInPlace) {
  const nn::Sequential model = small_model(0);
  const nn::Sequential other = small_model(1);
  save(path, model->named_parameters());
  restore(path, other->named_parameters()).assert_consumed();
  EXPECT_TRUE(same_weights(model, other));
}

struct Scale : nn::Module {
  explicit Scale(at::Device device) : weight(register_parameter("weight", at::ones({3}, device))) {}

  at::Tensor weight;
};

TEST_F(Trainer, AModuleOnTheMetaDeviceGetsMemoryAndTrains) {
  const auto step = [](const Scale& module, optim::Adam& optimizer) {
    optimizer.zero_grad();
    module.weight.square().sum().backward();
    optimizer.step();
  };
  const Scale trained(at::kCPU);
  optim::Adam optimizer(trained.parameters());
  step(trained, optimizer);
  save(path, {{"optimizer", optimizer}, {"model", trained}});
  step(trained, optimizer);

  const Scale empty(at::kMeta);
  optim::Adam resumed(empty.parameters());
  restore(path, {{"optimizer", resumed}, {"model", empty}}).assert_consumed();
  step(empty, resumed);
  EXPECT_TRUE(empty.weight.is_cpu() && empty.weight.equal(trained.weight));
}

}  // namespace
}  // namespace torchcairn::test
