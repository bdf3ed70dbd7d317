// Opening, choosing keys, converting, and the advice in errors.
#include "models.h"
#include "support.h"
#include "torchcairn/torchcairn.h"

namespace torchcairn::test {
namespace {

class Verbs : public ::testing::Test {
 protected:
  TempDirectory directory;
  std::string path = directory / "checkpoint";
};

TEST_F(Verbs, AManagersCallsForOneStepAddUp) {
  for (const bool force : {false, true}) {
    const std::string run = directory / (force ? "forced" : "closed");
    Manager manager(run, {{"w", at::ones(1)}}, {.every_steps = 10});
    manager.save(5, {{"loss", 1}},
                 {.metadata = Value::dict({{"a", 1}}), .assets = {{"first", Asset::bytes("")}}});
    manager.save(5, {{"accuracy", 2}},
                 {.force = force,
                  .metadata = Value::dict({{"b", 2}}),
                  .assets = {{"last", Asset::bytes("")}}});
    manager.close();

    const CheckpointInfo info = inspect(run);
    EXPECT_EQ(info.metrics, (Metrics{{"accuracy", 2}, {"loss", 1}}));
    EXPECT_EQ(info.metadata, Value::dict({{"a", 1}, {"b", 2}}));
    EXPECT_EQ(info.assets, (std::map<std::string, uint64_t>{{"first", 0}, {"last", 0}}));
  }
}

TEST_F(Verbs, AnEarlierCallsBadAssetIsRefusedOnceAllElseIsSaved) {
  for (const bool force : {false, true}) {
    const std::string run = directory / (force ? "forced" : "closed");
    Manager manager(run, {{"w", at::ones(1)}}, {.every_steps = 10});
    manager.save(
        5, {{"loss", 1}},
        {.assets = {
             {"../x", Asset::bytes("")}, {"gone", Asset::file(path)}, {"kept", Asset::bytes("")}}});
    EXPECT_THROW(force ? void(manager.save(5, {}, {.force = true})) : manager.close(),
                 InvalidArgumentError);

    const CheckpointInfo info = inspect(run);
    EXPECT_EQ(info.metrics, (Metrics{{"loss", 1}}));
    EXPECT_EQ(info.assets, (std::map<std::string, uint64_t>{{"kept", 0}}));
  }
}

TEST_F(Verbs, LateMetricsForASavedStepDoNotPassToTheLastStep) {
  Manager manager(path, {{"w", at::ones(1)}}, {.every_steps = 10});
  ASSERT_TRUE(manager.save(10));
  ASSERT_FALSE(manager.save(15, {{"loss", 1}}));
  manager.save(10, {{"accuracy", 2}});
  manager.close();
  EXPECT_EQ(inspect(path + "/10").metrics, (Metrics{{"accuracy", 2}}));
  EXPECT_EQ(inspect(path + "/15").metrics, (Metrics{{"loss", 1}}));
}

TEST_F(Verbs, AReaderGivesSlicesOfAStepThatIsPrunedMeanwhile) {
  const at::Tensor table = at::arange(60).view({5, 4, 3});
  Manager manager(path, {{"table", table}, {"name", "x"}}, {.keep_last = 1, .background = false});
  manager.save(1, {}, {.assets = {{"note", Asset::bytes("hi")}}});
  const Reader reader = torchcairn::open(path, {.step = "1"});
  EXPECT_EQ(reader.asset("note"), "hi");
  manager.save(2);
  manager.wait();

  const LazyTensor lazy = reader.tensor("table");
  EXPECT_EQ(lazy.dtype(), DType::kInt64);
  EXPECT_TRUE(lazy.read().equal(table));
  for (const auto& [axis, start, end] :
       {std::array<int64_t, 3>{0, 1, 3}, {-1, -2, 99}, {1, 3, 1}, {1, -99, 2}}) {
    EXPECT_TRUE(lazy.slice(0, 1)
                    .slice(axis, start, end)
                    .read()
                    .equal(table.slice(0, 1).slice(axis, start, end)));
  }
  EXPECT_EQ(reader.value("name"), Value("x"));
  EXPECT_EQ(reader.info().step, 1);
  EXPECT_FAILS(reader.tensor("name"), NotFoundError, "no tensor 'name'");
  EXPECT_FAILS(lazy.slice(3, 0, 1), InvalidArgumentError, "no axis 3");
}

TEST_F(Verbs, PatternsAndFunctionsChooseKeys) {
  save(path, {{"layers",
               {{"0", {{"ff", at::ones(1)}, {"norm", at::ones(1)}}},
                {"1", {{"ff", at::full(1, 2.0)}, {"norm", at::ones(1)}}}}}});
  const auto is_ff = [](const std::string& key) { return key.ends_with(".ff"); };
  const auto shortened = [](const std::string& key) { return "mlp" + key.substr(7, 1); };
  for (const RestoreOptions& options :
       {RestoreOptions{.select = {"layers.*.ff"}, .rename = {{"layers.*.ff", "mlp*"}}},
        RestoreOptions{.select_if = is_ff, .rename_with = shortened}}) {
    const at::Tensor both = at::zeros(2);
    restore(path, {{"mlp0", both.slice(0, 0, 1)}, {"mlp1", both.slice(0, 1)}}, options);
    EXPECT_TRUE(both.equal(at::arange(1.0, 3.0)));
  }
  EXPECT_EQ(load(path, {.select_if = is_ff, .rename_with = shortened}).items().size(), 2);
  EXPECT_FALSE(load(path, {.exclude = {"*.norm"}})["layers"][1].contains("norm"));
}

TEST(Costs, AManagerGoesByThemAndAnnouncesThem) {
  const TempDirectory run;
  std::vector<SaveCost> heard;
  Manager manager(run.path(), {{"w", torch::ones({1000})}},
                  {.overhead = 0.5, .on_commit = [&](const SaveCost& it) { heard.push_back(it); }});
  std::vector<int64_t> saved;
  for (int64_t step = 1; saved.size() < 3; ++step) {
    if (manager.save(step)) saved.push_back(step);
  }
  manager.wait();
  ASSERT_EQ(heard.size(), 3);
  for (size_t i = 0; i < heard.size(); ++i) {
    EXPECT_EQ(heard[i].step, saved[i]);
    EXPECT_GT(heard[i].bytes_written, 4000);
  }
  EXPECT_EQ(manager.last_commit().value_or(SaveCost()).step, saved.back());
}

TEST_F(Verbs, ConvertsAndExports) {
  const torch::nn::Sequential model = small_model(0);
  Manager manager(path, {{"model", model}, {"epoch", 3}});
  manager.save(1);
  manager.close();

  const ConvertReport report = export_weights(path, directory / "out", {.dtype = DType::kBFloat16});
  convert(path, directory / "first.safetensors", "safetensors", {.select = {"model.0.*"}});

  EXPECT_EQ(report.tensor_count, model->parameters().size() + model->buffers().size());
  EXPECT_TRUE(
      load(directory / "out")["0.weight"].tensor().equal(model->parameters()[0].to(at::kBFloat16)));
  EXPECT_EQ(inspect(directory / "first.safetensors").tensors.size(), 2);
  EXPECT_FAILS(export_weights(path, directory / "out"), AlreadyExistsError, "out");
  EXPECT_FAILS(convert(path, directory / "x", "onnx"), InvalidArgumentError, "'onnx'");
}

TEST_F(Verbs, AdviceIsSpeltInCpp) {
  save(path, {{"a", {{"w", at::ones(1)}}}});
  EXPECT_FAILS(restore(path, {{"c", at::ones(2)}}), MismatchError, ".strict = false");
  EXPECT_FAILS(restore(path, {{"b", {{"w", at::ones(1)}}}}), MismatchError,
               R"(.rename = {{"a", "b"}})");
  EXPECT_FAILS(restore(path, {{"a", {{"w", at::ones(1, at::kDouble)}}}}), MismatchError,
               ".cast = true");
  Manager manager(directory / "run", {{"w", at::ones(1)}});
  manager.save(2);
  EXPECT_FAILS(manager.save(1), InvalidArgumentError, ".overwrite = true");
}

}  // namespace
}  // namespace torchcairn::test
