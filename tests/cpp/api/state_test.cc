#include <malloc.h>

#include "models.h"
#include "support.h"
#include "torchcairn/torchcairn.h"

namespace torchcairn::test {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class StateTest : public ::testing::Test {
 protected:
  TempDirectory directory;
  std::string path = directory / "checkpoint";
};

class OptimizerTest : public StateTest, public ::testing::WithParamInterface<std::string> {};

TEST_P(OptimizerTest, ResumesBitForBit) {
  nn::Sequential model = small_model(0);
  const auto optimizer = make_optimizer(GetParam(), model->parameters());
  optimizer->param_groups()[0].options().set_lr(0.05);
  if (auto* sgd = dynamic_cast<optim::SGDOptions*>(&optimizer->param_groups()[0].options()))
    sgd->momentum(0.9);
  save(directory / "fresh", {{"model", model}, {"optimizer", optimizer}});
  train(model, *optimizer, 0, 3);
  save(path, {{"model", model}, {"optimizer", optimizer}});
  train(model, *optimizer, 3, 5);

  nn::Sequential other = small_model(1);
  const auto resumed = make_optimizer(GetParam(), other->parameters());
  // Into no state, into other state, and back to before the first step.
  for (const auto& [from, step] : {std::pair(path, 3), {path, 3}, {directory / "fresh", 0}}) {
    restore(from, {{"model", other}, {"optimizer", resumed}});
    train(other, *resumed, step, 5);
    EXPECT_TRUE(same_weights(model, other)) << from;
  }
}

INSTANTIATE_TEST_SUITE_P(All, OptimizerTest,
                         ::testing::Values("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "LBFGS"));

TEST_F(StateTest, EachGroupGetsItsOwnOptions) {
  const auto grouped = [](const nn::Sequential& model) {
    return optim::SGD({model->ptr(0)->parameters(), model->ptr(3)->parameters()}, 1.0);
  };
  const nn::Sequential model = small_model(0);
  optim::SGD saved = grouped(model);
  optim::SGD live = grouped(model);
  saved.param_groups()[0].options().set_lr(0.1);
  saved.param_groups()[1].options().set_lr(0.01);
  const optim::OptimizerOptions& held = live.param_groups()[1].options();

  save(path, saved);
  restore(path, live);

  EXPECT_EQ(live.param_groups()[0].options().get_lr(), 0.1);
  EXPECT_EQ(held.get_lr(), 0.01);
}

TEST_F(StateTest, AnotherAlgorithmIsAMismatch) {
  nn::Sequential model = small_model(0);
  optim::AdamW saved(model->parameters());
  train(model, saved, 0, 1);
  save(path, saved);
  optim::Adam adam(model->parameters());
  optim::SGD sgd(model->parameters(), 0.1);

  EXPECT_FAILS(restore(path, adam), MismatchError, "decoupled_weight_decay");
  EXPECT_FAILS(restore(path, sgd), MismatchError, "betas");
  EXPECT_TRUE(adam.state().empty());
}

TEST_F(StateTest, AnOptimizerThatRefusesItsSlotsKeepsItsOwn) {
  nn::Sequential model = small_model(0);
  optim::Adam optimizer(model->parameters());
  train(model, optimizer, 0, 1);
  save(path, optimizer, {.exclude = {"state.0.step"}});
  train(model, optimizer, 1, 2);
  const auto& slots = dynamic_cast<optim::AdamParamState&>(
      *optimizer.state().at(model->parameters()[0].unsafeGetTensorImpl()));
  const at::Tensor before = slots.exp_avg().clone();

  const Status status = restore(path, optimizer, {.strict = false});

  EXPECT_THAT(status.reasons.at(""), HasSubstr("has no 'step'"));
  EXPECT_TRUE(slots.exp_avg().equal(before));
}

TEST_F(StateTest, WhatIsLeftOutOfAnObjectKeepsItsLiveValue) {
  struct Pair : Stateful {
    explicit Pair(int64_t value) : number(value), tensor(at::full({1}, value)) {}
    State state_dict() const override { return {{"number", number}, {"tensor", tensor}}; }
    void load_state_dict(const State& saved) override {
      number = saved["number"].value().as_int();
      tensor = saved["tensor"].tensor();
    }
    int64_t number;
    at::Tensor tensor;
  };
  Pair saved(1);
  save(path, saved);
  for (const std::string left_out : {"number", "tensor"}) {
    Pair live(2);
    restore(path, live, {.exclude = {left_out}});
    EXPECT_EQ(live.number, left_out == "number" ? 2 : 1);
    EXPECT_EQ(live.tensor.item<int64_t>(), left_out == "tensor" ? 2 : 1);
  }
}

TEST_F(StateTest, AStepCountPastFloat32StaysExact) {
  const at::Tensor parameter = at::ones(2).requires_grad_();
  optim::Adagrad optimizer({parameter});
  const auto step = [&]() -> int64_t& {
    return dynamic_cast<optim::AdagradParamState&>(*optimizer.state().begin()->second).step();
  };
  step() = 16'777'217;
  save(path, optimizer);
  step() = 0;
  restore(path, optimizer);
  EXPECT_EQ(step(), 16'777'217);
}

TEST_F(StateTest, RestoringAgainAndAgainTakesNoMoreMemory) {
  nn::Sequential model = small_model(0);
  optim::Adam optimizer(model->parameters());
  train(model, optimizer, 0, 1);
  const State state = {{"model", model}, {"optimizer", optimizer}};
  save(path, state);
  for (int i = 0; i < 20; ++i) restore(path, state);
  const size_t before = mallinfo2().uordblks;

  for (int i = 0; i < 500; ++i) restore(path, state);

  EXPECT_LT(mallinfo2().uordblks, before + 100'000);
  EXPECT_EQ(optimizer.state().size(), model->parameters().size());
}

TEST_F(StateTest, OtherNestingIsListedAndARenameFixesIt) {
  const nn::Sequential model = small_model(0);
  const nn::Sequential inner = small_model(1);
  nn::Module outer;
  outer.register_module("body", inner);
  save(path, model);

  EXPECT_THAT([&] { restore(path, outer); },
              ::testing::ThrowsMessage<MismatchError>(
                  AllOf(HasSubstr("body.0.bias"), HasSubstr(" 0.bias"), HasSubstr("rename"))));
  EXPECT_FALSE(same_weights(model, inner));
  restore(path, outer, {.rename = {{"", "body"}}});
  EXPECT_TRUE(same_weights(model, inner));
}

TEST_F(StateTest, TiedWeightsAreStoredOnceAndAbsentOnesNotAtAll) {
  const nn::Linear layer(nn::LinearOptions(3, 3).bias(false));
  save(path, nn::Sequential(layer, layer));
  const CheckpointInfo info = inspect(path);
  EXPECT_EQ(info.tensors.size(), 2);
  EXPECT_EQ(info.tensor_bytes, 9 * sizeof(float));
}

TEST_F(StateTest, VariablesOfEveryKindComeBack) {
  struct Variables {
    bool flag = false;
    int8_t small = 0;
    uint64_t seed = 0;
    float rate = 0;
    std::string name{};
    std::optional<double> best{};
    std::vector<bool> mask{};
    std::map<std::string, std::vector<int>> table{};
    Value anything{};

    State state() {
      return {{"flag", &flag},
              {"numbers", State::list({&small, &seed, &rate})},
              {"more", {{"name", &name}, {"best", &best}, {"mask", &mask}, {"table", &table}}},
              {"anything", &anything}};
    }
    bool operator==(const Variables&) const = default;
  };
  Variables saved{true, -3, UINT64_MAX, 0.1F, "run", 2.5, {true, false}, {{"a", {1, 2}}}, "text"};
  Variables live;

  save(path, saved.state());
  restore(path, live.state());

  EXPECT_TRUE(live == saved);
  EXPECT_EQ(load(path)["more"]["table"]["a"][1].as<int>(), 2);
}

TEST_F(StateTest, AValueThatDoesNotFitIsFoundBeforeAnythingChanges) {
  save(path, {{"w", at::ones(2)}, {"big", 300}, {"text", "x"}, {"negative", -1}, {"fits", 7}});
  const at::Tensor weights = at::zeros(2);
  int8_t big = 0;
  double text = 0;
  size_t negative = 0;
  int fits = 0;
  const State state = {
      {"w", weights}, {"big", &big}, {"text", &text}, {"negative", &negative}, {"fits", &fits}};

  EXPECT_FAILS(restore(path, state), MismatchError, "cannot hold 300");
  EXPECT_EQ(weights.sum().item<double>() + fits, 0);

  const Status status = restore(path, state, {.strict = false});
  EXPECT_THAT(status.mismatched, ElementsAre("big", "negative", "text"));
  EXPECT_THAT(status.restored, ElementsAre("fits", "w"));
  EXPECT_EQ(fits, 7);
}

// It would be a copy that never changes.
static_assert(!std::constructible_from<State, int&>);

TEST_F(StateTest, AForgottenAmpersandIsAnError) {
  save(path, {{"epoch", 3}, {"list", State::list({1, 2})}});
  const int epoch = 0;
  EXPECT_FAILS(restore(path, {{"epoch", epoch}}, {.select = {"epoch"}}), MismatchError, "pointer");
  EXPECT_FAILS(restore(path, {{"epoch", 3}, {"list", State::list({})}}), MismatchError, "list.0");
  EXPECT_TRUE(restore(path, {{"epoch", 3}, {"list", State::list({1, 2})}}).is_complete());
}

TEST_F(StateTest, ATensorVariableTakesWhateverWasSaved) {
  at::Tensor absent;
  save(path, {{"a", at::ones(3)}, {"b", at::ones(3)}, {"c", at::ones(3)}, {"d", &absent}});
  at::Tensor undefined;
  at::Tensor shorter = at::zeros(1);
  at::Tensor fitting = at::zeros(3);
  at::Tensor cleared = at::zeros(3);

  restore(path, {{"a", &undefined}, {"b", &shorter}, {"c", &fitting}, {"d", &cleared}});

  for (const at::Tensor& tensor : {undefined, shorter, fitting})
    EXPECT_TRUE(tensor.equal(at::ones(3)));
  EXPECT_FALSE(cleared.defined());
}

TEST_F(StateTest, GeneratorsDrawTheSameAgain) {
  const at::Generator own = at::detail::createCPUGenerator(5);
  const State state = {{"own", own}, {"global", rng()}};
  const auto draw = [&] { return at::cat({at::rand(3, own), at::rand(3)}); };
  save(path, state);
  const at::Tensor first = draw();
  restore(path, state);
  EXPECT_TRUE(draw().equal(first));
}

TEST_F(StateTest, AnObjectThatThrowsIsNamed) {
  struct Picky : Stateful {
    State state_dict() const override { return {{"x", 1}}; }
    void load_state_dict(const State& saved) override { saved["y"]; }
  };
  const State state = {{"picky", std::make_shared<Picky>()}};
  save(path, state);
  EXPECT_FAILS(restore(path, state), MismatchError, "'picky' did not accept");
}

TEST_F(StateTest, AnObjectWithPerRankStateIsHandedItsOwn) {
  struct Reader : Stateful {
    int64_t cursor = 0;
    State state_dict() const override { return per_rank({{"cursor", at::scalar_tensor(cursor)}}); }
    void load_state_dict(const State& saved) override {
      cursor = saved["cursor"].tensor().item<int64_t>();
    }
  } reader;
  reader.cursor = 5;
  save(path, {{"reader", reader}});
  reader.cursor = 0;
  restore(path, {{"reader", reader}});
  EXPECT_EQ(reader.cursor, 5);
}

TEST_F(StateTest, AModuleThatIsStatefulMustBeGivenAsThatToo) {
  struct Layer : nn::Module, Stateful {
    int calls = 0;
    State state_dict() const override { return calls; }
    void load_state_dict(const State& saved) override { calls = saved.as<int>(); }
  };
  nn::Module model;
  const auto layer = model.register_module("layer", std::make_shared<Layer>());
  EXPECT_FAILS(save(path, {{"model", model}}), UnsupportedError, "'model.layer'");

  const State state = {{"model", model}, {"calls", static_cast<Stateful&>(*layer)}};
  layer->calls = 3;
  save(path, state);
  layer->calls = 0;
  restore(path, state);
  EXPECT_EQ(layer->calls, 3);
}

TEST_F(StateTest, AnUnsignedValueKeepsItsSign) {
  save(path, {{"t", at::ones(1)}}, {.metadata = Value::dict({{"seed", UINT64_MAX - 1}})});
  EXPECT_EQ(from_value<uint64_t>(inspect(path).metadata["seed"]), UINT64_MAX - 1);
}

TEST_F(StateTest, WhatCannotBeSavedIsNamed) {
  struct Custom : optim::Optimizer {
    Custom() : Optimizer(std::vector<at::Tensor>(), std::make_unique<optim::SGDOptions>(1)) {}
    at::Tensor step(LossClosure /*closure*/) override { return {}; }
  } custom;
  const at::Tensor meta = at::empty(2, at::kMeta);
  const Shard half({4}, {{{0}, {2}}});
  save(path, {{"t", at::ones(2)}});

  EXPECT_FAILS(save(path, {{"o", custom}}), UnsupportedError, "'o'");
  EXPECT_FAILS(save(path, {{"a", {{"b", at::Tensor()}}}}), UnsupportedError, "'a.b'");
  EXPECT_FAILS(save(path, {{"a", 1}, {"a", 2}}), InvalidArgumentError, "'a'");
  EXPECT_FAILS(save(path, static_cast<int*>(nullptr)), InvalidArgumentError, "null");
  EXPECT_FAILS(save(path, with_shards(small_model(0), {{"typo", half}})), InvalidArgumentError,
               "'typo'");
  const at::Tensor tied = at::ones(2);
  EXPECT_FAILS(save(path, {{"a", tied}, {"b", sharded(tied, half)}}), InvalidArgumentError,
               "earlier key");
  EXPECT_FAILS(restore(path, {{"t", meta}}), UnsupportedError, "meta");
  EXPECT_TRUE(load(path)["t"].tensor().equal(at::ones(2)));
}

TEST_F(StateTest, WhatLoadReturnsCanBeSavedAgain) {
  nn::Sequential model = small_model(0);
  optim::Adam optimizer(model->parameters());
  train(model, optimizer, 0, 1);
  const State state = {{"model", model}, {"optimizer", optimizer}, {"rng", rng()}};
  save(path, state);

  save(directory / "copy", load(path));

  EXPECT_THAT(restore(directory / "copy", state).restored,
              Contains("optimizer.state.model.0.weight.exp_avg"));
  EXPECT_FAILS(load(path)["modle"], NotFoundError, "'model'");
  EXPECT_FAILS(load(path)["model"].tensor(), MismatchError, "found a module");
}

TEST_F(StateTest, ErrorsKeepTheirClass) {
  EXPECT_THROW(load(path), NotFoundError);
  save(path, {{"t", at::ones(100)}});
  for (const auto& file : std::filesystem::directory_iterator(path)) {
    if (file.path().extension() == ".safetensors") resize_file(file, file.file_size() - 1);
  }
  EXPECT_THROW(verify(path), CorruptionError);
}

TEST_F(StateTest, AnEpochThatIsLeftEarlyRunsAgain) {
  std::vector<std::string> visited;
  for (const bool breaks : {true, false}) {
    int total = 0;
    Manager manager(path, {{"total", &total}});
    for (const int64_t fold : manager.epochs(2, "fold")) {
      bool left = false;
      for (const int64_t epoch : manager.epochs(2)) {
        visited.push_back(std::to_string(fold) + std::to_string(epoch));
        ++total;
        left = breaks && fold == 1 && epoch == 1;
        if (left) break;
      }
      if (left) break;
    }
    EXPECT_EQ(total, 4);
  }
  EXPECT_THAT(visited, ElementsAre("00", "01", "10", "11", "11"));
}

TEST_F(StateTest, AManagerResumesInsideAnEpoch) {
  int batches = 7;
  {
    Manager first(path, {{"batches", &batches}});
    first.save(0, {}, {.metadata = "zero", .assets = {{"note", Asset::bytes("hi")}}});
    batches = 12;
    first.save_recovery(1, 5);
  }
  batches = 0;
  Manager second(path, {{"batches", &batches}}, {.read_only = true});

  EXPECT_EQ(second.restore(), 0);
  EXPECT_EQ(second.recovery(), (Recovery{1, 5}));
  EXPECT_EQ(batches, 12);
  EXPECT_EQ(inspect(second.path(0)).metadata, Value("zero"));
  EXPECT_EQ(inspect(second.path(0)).step, 0);
  EXPECT_EQ(load_asset(second.path(0), "note"), "hi");
  EXPECT_FAILS(second.save(1), InvalidArgumentError, "read_only");
}

TEST_F(StateTest, WhatIsPastALimitIsRefusedBeforeItIsConverted) {
  std::vector<std::vector<uint8_t>> rows(3'300'000, std::vector<uint8_t>(10));
  rows[0].clear();  // So they make no tensor.
  EXPECT_FAILS(save(path, {{"rows", &rows}}), UnsupportedError, "'rows': plain values may take");
  EXPECT_FAILS(to_value(std::vector<float>(34'000'000)), UnsupportedError, "bulk data");

  // Each level is kept, so that no destructor has to recurse through all.
  std::vector<State> levels = {at::ones(1)};
  while (levels.size() < 100'000) levels.push_back(State::list({levels.back()}));
  EXPECT_FAILS(save(path, levels.back()), UnsupportedError, "more than 200 levels");
  while (!levels.empty()) levels.pop_back();
}

}  // namespace
}  // namespace torchcairn::test
