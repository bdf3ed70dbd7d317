// What a State takes through StateTraits, and what it leaves alone.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/optim/schedulers/step_lr.h>

#include <chrono>
#include <random>

#include "models.h"
#include "support.h"
#include "torchcairn/torchcairn.h"

// It has neither a default constructor nor public members.
class Timer {
 public:
  explicit Timer(int64_t ticks) : ticks_(ticks) {}
  int64_t ticks() const { return ticks_; }

 private:
  int64_t ticks_;
};

namespace torchcairn::test {

enum class Phase : uint8_t { kWarm, kMain };

struct Episode {
  Phase phase = Phase::kWarm;
  std::vector<float> rewards{};
  std::optional<std::pair<int, std::string>> best{};
  int unsaved = 0;

  bool operator==(const Episode&) const = default;
};

struct Player {
  torch::nn::Linear net{2, 2};
  std::shared_ptr<torch::optim::Adam> optimizer =
      std::make_shared<torch::optim::Adam>(net->parameters());
  int games = 0;

  void play() {
    optimizer->zero_grad();
    net(at::ones({1, 2})).square().sum().backward();
    optimizer->step();
    ++games;
  }
};

// Its members refer to each other, so it cannot be moved.
struct Agent {
  torch::nn::Linear net{1, 1};
  torch::optim::SGD optimizer{net->parameters(), 1.0};
  torch::optim::StepLR scheduler{optimizer, 1, 0.5};
};

struct Tree {
  int label = 0;
  std::vector<std::shared_ptr<Tree>> branches{};
};

}  // namespace torchcairn::test

template <>
struct torchcairn::StateTraits<torchcairn::test::Episode> {
  static State state(test::Episode& it) {
    return {{"phase", &it.phase}, {"rewards", &it.rewards}, {"best", &it.best}};
  }
};

template <>
struct torchcairn::StateTraits<Timer> {
  static Timer make() { return Timer(0); }
  static State state(Timer& timer) {
    return converted([&] { return timer.ticks(); }, [&](int64_t ticks) { timer = Timer(ticks); });
  }
};

template <>
struct torchcairn::StateTraits<torchcairn::test::Player> {
  static State state(test::Player& it) {
    return {{"net", it.net}, {"optimizer", it.optimizer}, {"games", &it.games}};
  }
};

template <>
struct torchcairn::StateTraits<torchcairn::test::Agent> {
  static State state(test::Agent& it) {
    return {{"net", it.net}, {"optimizer", it.optimizer}, {"scheduler", it.scheduler}};
  }
};

template <>
struct torchcairn::StateTraits<torchcairn::test::Tree> {
  static State state(test::Tree& it) { return {{"label", &it.label}, {"branches", &it.branches}}; }
};

namespace torchcairn::test {
namespace {

namespace nn = torch::nn;

class Variables : public ::testing::Test {
 protected:
  // Into an empty one, and into one that holds something else.
  template <typename T>
  void expect_round_trip(T saved, T other) {
    save(path, {{"it", &saved}});
    T empty{};
    for (T* live : {&empty, &other}) {
      restore(path, {{"it", live}});
      EXPECT_TRUE(*live == saved) << c10::demangle_type<T>();
    }
    EXPECT_TRUE(load(path)["it"].as<T>() == saved) << c10::demangle_type<T>();
  }

  TempDirectory directory;
  std::string path = directory / "checkpoint";
};

static_assert(!std::constructible_from<State, std::deque<int>&>);
static_assert(!std::constructible_from<State, Phase&>);
static_assert(!std::constructible_from<State, std::function<void()>*>);

TEST_F(Variables, StandardTypesComeBackNestedInAnyWay) {
  const Episode episode{Phase::kMain, {1, 2}, {{3, "x"}}};
  expect_round_trip(Phase::kMain, Phase::kWarm);
  expect_round_trip<std::deque<Episode>>({episode, {}, episode}, {{}});
  expect_round_trip<std::list<std::tuple<char, Phase>>>({{'a', Phase::kMain}}, {{}, {}});
  expect_round_trip<std::array<std::optional<Episode>, 2>>({episode, {}}, {{{}, episode}});
  expect_round_trip<std::map<Phase, std::set<int>>>({{Phase::kMain, {1, 2}}}, {{{}, {7}}});
  expect_round_trip<std::unordered_map<uint64_t, double>>({{UINT64_MAX, 1}, {0, 2}}, {{5, 5}});
  expect_round_trip<std::map<std::pair<int, int>, Episode>>({{{1, -2}, episode}}, {{}});
  expect_round_trip<std::map<std::string, Episode>>({{"a.b", episode}, {"", {}}}, {{"c", {}}});
  expect_round_trip<std::multimap<int, std::string>>({{1, "b"}, {1, "a"}}, {});
  expect_round_trip<std::variant<std::monostate, int, Episode>>(episode, 3);
  expect_round_trip(std::queue<int>({3, 1}), std::queue<int>({9}));
  expect_round_trip(std::bitset<70>(5), std::bitset<70>(2));
  expect_round_trip(std::chrono::milliseconds(7), std::chrono::milliseconds(1));
  expect_round_trip<std::complex<float>>({1, 2}, {3, 4});
}

TEST_F(Variables, TypesWithoutCopiesOrDefaultsComeBack) {
  struct All {
    std::atomic<int64_t> frames = 0;
    std::unique_ptr<Episode> current;
    std::vector<Timer> timers;
    std::priority_queue<int> waiting;
    float gains[2] = {};

    State state() { return State::list({&frames, &current, &timers, &waiting, &gains}); }
  } saved, live;
  saved.frames = 9;
  saved.current = std::make_unique<Episode>(Phase::kMain);
  saved.timers = {Timer(4), Timer(5)};
  saved.waiting.push(1), saved.waiting.push(8);
  saved.gains[1] = 0.5;
  save(directory / "empty", live.state());
  save(path, saved.state());

  restore(path, live.state());
  EXPECT_EQ(live.frames, 9);
  EXPECT_EQ(*live.current, *saved.current);
  EXPECT_EQ(live.timers.at(1).ticks(), 5);
  EXPECT_EQ(live.waiting.top(), 8);
  EXPECT_EQ(live.gains[1], 0.5);
  restore(directory / "empty", live.state());
  EXPECT_TRUE(!live.current && live.timers.empty() && live.waiting.empty());
}

TEST_F(Variables, ContainersTakeItemsThatCannotBeCopiedOrMoved) {
  struct All {
    std::map<std::string, std::atomic<int>> counts;
    std::map<std::string, int[2]> rows;
    std::multimap<float, std::unique_ptr<int>> ranked;
    std::forward_list<std::unique_ptr<int>> chain;

    State state() { return State::list({&counts, &rows, &ranked, &chain}); }
  } saved, live;
  saved.counts["a"] = 1;
  saved.rows["b"][1] = 2;
  for (const int it : {3, 4, 5}) {
    saved.ranked.emplace(0.5, std::make_unique<int>(it));
    saved.chain.push_front(std::make_unique<int>(it));
  }
  live.ranked.emplace(0.5, nullptr), live.ranked.emplace(0.7, nullptr);
  live.chain.emplace_front();
  save(path, saved.state());

  restore(path, live.state());

  std::vector<int> all = {live.counts.at("a"), live.rows.at("b")[1]};
  for (const auto& entry : live.ranked) all.push_back(*entry.second);
  for (const auto& link : live.chain) all.push_back(*link);
  EXPECT_EQ(all, (std::vector{1, 2, 3, 4, 5, 5, 4, 3}));
}

TEST_F(Variables, WhatARestoreMakesIsMadeWhereItStays) {
  struct All {
    std::deque<Agent> queue;
    std::map<int, Agent> table;
    std::optional<Agent> maybe;
    std::variant<int, Agent> either;

    State state() { return State::list({&queue, &table, &maybe, &either}); }
  } saved, live;
  saved.queue.emplace_back(), saved.table[1], saved.maybe.emplace(), saved.either.emplace<1>();
  saved.queue[0].net->to(at::kDouble);
  save(path, saved.state());

  const at::Tensor drawn = at::detail::getDefaultCPUGenerator().get_state();
  EXPECT_FAILS(restore(path, live.state()), MismatchError, ".cast = true");
  EXPECT_TRUE(drawn.equal(at::detail::getDefaultCPUGenerator().get_state()));
  restore(path, live.state(), {.cast = true});

  for (Agent* agent :
       {&live.queue.at(0), &live.table.at(1), &live.maybe.value(), &get<1>(live.either)}) {
    agent->scheduler.step(), agent->scheduler.step();
    EXPECT_EQ(agent->optimizer.param_groups()[0].options().get_lr(), 0.5);
  }
}

TEST_F(Variables, AVariableTakesNoNumberThatWouldMeanAnother) {
  double large = 1e300;
  std::vector<double> many(5000, large);
  std::chrono::milliseconds span(1500);
  save(path, {{"large", &large}, {"many", &many}, {"span", &span}});
  float small = 0;
  std::vector<float> floats;
  std::chrono::seconds seconds(0);
  const Status status =
      restore(path, {{"large", &small}, {"many", &floats}, {"span", &seconds}}, {.strict = false});
  EXPECT_THAT(status.mismatched, ::testing::ElementsAre("large", "many", "span"));
  EXPECT_TRUE(small == 0 && floats.empty() && seconds.count() == 0);
}

TEST_F(Variables, AParameterStaysItsOptimizersOrIsAMismatch) {
  save(path, {{"it", at::ones(1)}});
  at::Tensor scalar = at::zeros({}).requires_grad_();
  EXPECT_FAILS(restore(path, {{"it", &scalar}}), MismatchError, "float32[1]");
  at::Tensor wide = at::zeros(1, at::kDouble).requires_grad_();
  const at::Tensor held = wide;
  restore(path, {{"it", &wide}}, {.cast = true});
  EXPECT_TRUE(wide.is_same(held) && wide.requires_grad() && held.item<double>() == 1);
}

TEST_F(Variables, AnEmptyScriptedModuleIsAMismatch) {
  std::vector<torch::jit::Module> saved = {torch::jit::Module("Scripted")};
  saved[0].register_buffer("count", at::zeros(1));
  save(path, {{"it", &saved}});
  std::vector<torch::jit::Module> none;
  EXPECT_FAILS(restore(path, {{"it", &none}}), MismatchError, "Load it first");
}

TEST_F(Variables, ADistributionKeepsTheNumberThatItHasDrawnAhead) {
  std::mt19937 engine(std::random_device{}());
  std::normal_distribution<double> normal;
  const State state = {{"engine", engine}, {"normal", normal}};
  normal(engine);
  save(path, state);
  const std::array expected = {normal(engine), normal(engine)};
  restore(path, state);
  EXPECT_EQ((std::array{normal(engine), normal(engine)}), expected);
}

TEST_F(Variables, ItemsThatAreThereKeepWhatTheStateDoesNotName) {
  std::vector<Episode> saved(2, {Phase::kMain});
  std::vector<Episode> live = {{.unsaved = 7}};
  save(path, &saved);
  restore(path, &live);
  EXPECT_EQ(live, (std::vector<Episode>{{.phase = Phase::kMain, .unsaved = 7}, {Phase::kMain}}));

  std::map<std::pair<int, int>, Episode> table = {{{1, 1}, {.unsaved = 1}},
                                                  {{2, 2}, {.unsaved = 2}}};
  const auto before = table;
  save(path, &table);
  table[{0, 0}].unsaved = 9;
  restore(path, &table);
  EXPECT_EQ(table, before);
}

TEST_F(Variables, AMisfitDeepInsideIsNamedBeforeAnythingChanges) {
  std::map<std::string, std::vector<std::pair<int, int>>> wide = {{"a", {{1, 2}, {3, 300}}}};
  std::map<std::string, std::vector<std::pair<int, int8_t>>> narrow;
  const at::Tensor weights = at::zeros(2);
  save(path, {{"w", at::ones(2)}, {"table", &wide}});
  EXPECT_FAILS(restore(path, {{"w", weights}, {"table", &narrow}}), MismatchError,
               "table: in 'a', in '1', in '1', the live integer type cannot hold 300");
  EXPECT_TRUE(narrow.empty() && weights.equal(at::zeros(2)));
}

TEST_F(Variables, LongListsOfNumbersAreTensors) {
  std::vector<float> rewards(100'000);
  std::iota(rewards.begin(), rewards.end(), 0.5F);
  expect_round_trip(rewards, std::vector<float>(rewards.size()));
  EXPECT_EQ(inspect(path).tensor_bytes, rewards.size() * sizeof(float));
  EXPECT_EQ(load(path)["it"][3].as<float>(), 3.5);
  std::vector<int> integers;
  EXPECT_FAILS(restore(path, {{"it", &integers}}), MismatchError, "float32[100000]");

  expect_round_trip(std::deque<Phase>(5000, Phase::kMain), {Phase::kWarm});
  expect_round_trip(std::vector<bool>(5000, true), {false});
  expect_round_trip(std::vector<std::array<int16_t, 3>>(5000, {1, 2, 3}), {{4, 5, 6}});
  EXPECT_EQ(inspect(path).tensors.at("it").shape, (Shape{5000, 3}));
  expect_round_trip<std::map<std::string, std::vector<float>>>({{"a", rewards}, {"b", {1}}}, {});
  EXPECT_TRUE(inspect(path).tensors.contains("it.a"));

  std::vector<Episode> many(1000, {.rewards = std::vector<float>(100, 1)});
  expect_round_trip(many, {});
  EXPECT_GT(inspect(path).tensors.size(), 300);

  save(path, {{"it", &rewards}}, {.store_as = {{"it", DType::kBFloat16}}});
  EXPECT_EQ(load(path)["it"].as<std::vector<float>>(), rewards);
  EXPECT_TRUE(restore(path, {{"it", std::as_const(rewards)}}).is_complete());
}

TEST_F(Variables, ALongListMayGrowWhileItIsSavedInTheBackground) {
  std::vector<double> losses;
  Manager manager(path, {{"losses", &losses}}, {.keep_last = 1, .every_steps = 2});
  for (int step = 1; step <= 9; ++step) {
    losses = std::vector<double>(step * 50'000, step);
    manager.save(step);
  }
  manager.close();
  EXPECT_EQ(load(path)["losses"].as<std::vector<double>>(), losses);
}

TEST_F(Variables, ClosingSavesTheLastStepThoughAVariableWasAssignedBeforeIt) {
  std::vector<at::Tensor> seen = {at::zeros(2)};
  at::Tensor position = seen[0];
  Manager manager(path, {{"position", &position}, {"seen", &seen}}, {.every_steps = 5});
  position = seen.emplace_back(at::ones(2));
  manager.save(1);
  manager.close();
  EXPECT_EQ(manager.latest_step(), 1);
}

TEST_F(Variables, ATensorVariableWritesIntoNothingThatOthersHold) {
  save(path, {{"it", at::ones(4)}});
  const at::Tensor initial = at::zeros(4);
  const at::Tensor rollout = at::zeros({2, 4});
  std::vector<float> foreign(4);
  for (int kind = 0; kind < 4; ++kind) {
    at::Tensor variable = kind == 0   ? initial
                          : kind == 1 ? initial.detach()
                          : kind == 2 ? rollout[1]
                                      : at::from_blob(foreign.data(), {4});
    restore(path, {{"it", &variable}});
    EXPECT_TRUE(variable.equal(at::ones(4)));
  }
  EXPECT_EQ((initial.sum() + rollout.sum()).item<float>() + foreign[0], 0);

  at::Tensor own = at::zeros(4);
  const void* memory = own.data_ptr();
  at::Tensor parameter = at::zeros(4).requires_grad_();
  const torch::optim::SGD optimizer({parameter}, 1.0);
  for (at::Tensor* variable : {&own, &parameter}) restore(path, {{"it", variable}});
  EXPECT_EQ(own.data_ptr(), memory);
  EXPECT_TRUE(parameter.is_same(optimizer.param_groups()[0].params()[0]) &&
              parameter.equal(at::ones(4)));
}

TEST_F(Variables, AModulesBufferStaysItsBuffer) {
  const nn::BatchNorm1d norm(2);
  auto* mean = const_cast<at::Tensor*>(&norm->running_mean);
  const State state = {{"mean", mean}, {"norm", norm}};
  save(path, state);
  restore(path, state);
  EXPECT_TRUE(mean->is_same(norm->buffers()[0]));
}

TEST_F(Variables, AHolderWithAnAmpersandFollowsItsAssignments) {
  const nn::Linear online(2, 2);
  nn::Linear target(2, 2);
  auto pointer = std::make_shared<nn::LinearImpl>(2, 2);
  torch::jit::Module scripted("Scripted");
  scripted.register_buffer("count", at::zeros(1));
  const State live = {{"target", &target}, {"pointer", &pointer}, {"scripted", &scripted}};
  const std::array<State, 4> stale = {target, target, pointer, scripted};

  target = std::dynamic_pointer_cast<nn::LinearImpl>(online->clone());
  pointer = online.ptr();
  scripted = scripted.deepcopy();
  scripted.setattr("count", at::ones(1));

  save(path, live);
  const State saved = load(path);
  EXPECT_TRUE(saved["target"]["weight"].tensor().equal(online->weight));
  EXPECT_TRUE(saved["pointer"]["weight"].tensor().equal(online->weight));
  EXPECT_EQ(saved["scripted"]["count"].tensor().item<int>(), 1);
  for (const State& item : stale) {
    EXPECT_FAILS(save(path, {{"old", item}}), InvalidArgumentError, "'old': nothing but the state");
    EXPECT_FAILS(restore(path, {{"old", item}}), InvalidArgumentError, "with &");
  }
}

TEST_F(Variables, AContainerOfModulesGrowsAndNeverDropsOne) {
  std::vector<Player> league(3);
  for (Player& player : league) player.play();
  save(path, {{"league", &league}});
  std::vector<Player> live(1);
  const at::Tensor first = live[0].net->weight;

  restore(path, {{"league", &live}});

  ASSERT_EQ(live.size(), 3);
  EXPECT_TRUE(first.is_same(live[0].net->weight));
  for (size_t i = 0; i < live.size(); ++i) {
    league[i].play(), live[i].play();
    EXPECT_TRUE(live[i].games == 2 && live[i].net->weight.equal(league[i].net->weight));
  }
  live.emplace_back();
  EXPECT_FAILS(restore(path, {{"league", &live}}), MismatchError, "a restore drops none");

  std::vector<nn::Linear> layers = {nn::Linear(2, 2)};
  std::vector<nn::Linear> none;
  save(path, {{"layers", &layers}});
  EXPECT_FAILS(restore(path, {{"layers", &none}}), MismatchError, "LinearImpl was saved");
}

TEST_F(Variables, PointersShareWhatTheyShared) {
  const auto leaf = std::make_shared<Tree>(1);
  Tree saved{0, {leaf, leaf, std::make_shared<Tree>(2)}};
  save(path, saved);
  const auto one = std::make_shared<Tree>();
  for (Tree live : {Tree(), Tree{0, {one, std::make_shared<Tree>(), one}}}) {
    restore(path, live);
    EXPECT_EQ(live.branches.at(0), live.branches.at(1));
    EXPECT_EQ(live.branches[0]->label, 1);
    EXPECT_EQ(live.branches.at(2)->label, 2);
  }

  leaf->branches = {leaf};
  EXPECT_FAILS(save(path, saved), UnsupportedError, "contains itself");
  leaf->branches.clear();
}

TEST_F(Variables, PointersToAnythingShareWhatTheyShared) {
  const auto expect_shared = [&]<typename T>(std::shared_ptr<T> one, std::shared_ptr<T> equal) {
    std::vector saved = {one, one, equal};
    save(path, &saved);
    for (std::vector live : {std::vector<std::shared_ptr<T>>(), {one}, {equal, one}}) {
      restore(path, &live);
      EXPECT_TRUE(live.at(0) == live.at(1) && live[0] != live.at(2)) << c10::demangle_type<T>();
    }
  };
  expect_shared(std::make_shared<std::mt19937>(), std::make_shared<std::mt19937>());
  expect_shared(std::make_shared<Timer>(1), std::make_shared<Timer>(1));
  expect_shared(std::make_shared<const Tree>(1), std::make_shared<const Tree>(1));
  expect_shared(std::make_shared<std::vector<float>>(5000),
                std::make_shared<std::vector<float>>(5000));
  expect_shared(std::make_shared<at::Tensor>(at::ones(1)),
                std::make_shared<at::Tensor>(at::ones(1)));
}

TEST_F(Variables, SparseTensorsOfEveryLayoutComeBack) {
  const at::Tensor dense = at::eye(4).mul(3);
  const std::array<std::function<at::Tensor(const at::Tensor&)>, 4> forms = {
      [](const auto& it) { return it.to_sparse(); },
      [](const auto& it) { return it.to_sparse_csr(); },
      [](const auto& it) { return it.to_sparse_csc(); },
      [](const auto& it) { return it.to_sparse_bsr({2, 2}); }};
  for (const auto& sparse : forms) {
    nn::Module saved;
    nn::Module live;
    at::Tensor variable = saved.register_buffer("graph", sparse(dense));
    const at::Tensor buffer = live.register_buffer("graph", sparse(at::ones({4, 4})));
    save(path, {{"module", saved}, {"variable", &variable}});
    variable = at::ones(2).to_sparse();

    restore(path, {{"module", live}, {"variable", &variable}});

    for (const at::Tensor& it : {buffer, variable, load(path)["variable"].tensor()})
      EXPECT_TRUE(it.layout() == buffer.layout() && it.to_dense().equal(dense));
    EXPECT_FAILS(restore(path, {{"variable", sparse(at::eye(2))}}, {.select = {"variable"}}),
                 MismatchError, "shape");
  }
}

}  // namespace
}  // namespace torchcairn::test
