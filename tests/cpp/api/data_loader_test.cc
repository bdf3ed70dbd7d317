#include "torchcairn/data_loader.h"

#include <torch/data/datasets.h>
#include <torch/data/samplers/distributed.h>
#include <torch/data/samplers/sequential.h>
#include <torch/data/transforms/stack.h>

#include "support.h"
#include "torchcairn/torchcairn.h"

namespace torchcairn::test {
namespace {

namespace data = torch::data;

auto numbers_below(int64_t count) {
  return data::datasets::TensorDataset(at::arange(count))
      .map(data::transforms::Stack<data::TensorExample>());
}

// The samples of three epochs, from the checkpoint `from` on. It saves after each batch and epoch.
std::vector<int64_t> samples_from(const auto& loader, const std::string& run, int from) {
  std::vector<int64_t> seen;
  int epoch = 0;
  int saves = 0;
  const State state = {
      {"loader", loader}, {"seen", &seen}, {"epoch", &epoch}, {"saves", &saves}, {"rng", rng()}};
  const auto checkpoint = [&] {
    if (from == 0) save(run + std::to_string(++saves), state);
  };
  if (from > 0) restore(run + std::to_string(from), state);
  for (; epoch < 3; ++epoch, checkpoint()) {
    if constexpr (requires { loader->sampler().set_epoch(0); }) loader->sampler().set_epoch(epoch);
    for (const data::TensorExample& batch : *loader) {
      for (const at::Tensor& sample : batch.data.unbind()) seen.push_back(sample.item<int64_t>());
      checkpoint();
    }
  }
  return seen;
}

void expect_exact_resumes(const auto& make, size_t samples) {
  const TempDirectory directory;
  const std::vector<int64_t> whole = samples_from(make(), directory / "step", 0);
  EXPECT_EQ(whole.size(), samples);
  for (int from = 1; from <= 9; ++from)
    EXPECT_EQ(samples_from(make(), directory / "step", from), whole) << from;
}

TEST(DataLoader, ResumesAfterEveryBatchAndEpoch) {
  for (const size_t workers : {0, 2}) {
    const auto options = data::DataLoaderOptions(3).workers(workers);
    expect_exact_resumes([&] { return torchcairn::make_data_loader(numbers_below(14), options); },
                         42);
    expect_exact_resumes(
        [&] {
          return torchcairn::make_data_loader(numbers_below(20),
                                              data::samplers::DistributedRandomSampler(20, 2, 1),
                                              data::DataLoaderOptions(options).drop_last(true));
        },
        27);
  }
}

TEST(DataLoader, GoesBackInsideItsLoopAndOnAfterABreak) {
  const TempDirectory directory;
  const auto loader = torchcairn::make_data_loader<data::samplers::SequentialSampler>(
      numbers_below(5), data::DataLoaderOptions(1).workers(2));
  std::vector<int64_t> seen;
  for (int loop = 0; loop < 2; ++loop) {
    for (const data::TensorExample& batch : *loader) {
      seen.push_back(batch.data.item<int64_t>());
      if (seen.size() == 1) save(directory / "x", loader);
      if (seen.size() == 3) restore(directory / "x", loader);
      if (seen.size() == 4) break;
    }
  }
  EXPECT_THAT(seen, ::testing::ElementsAre(0, 1, 2, 1, 2, 3, 4));

  const auto larger =
      torchcairn::make_data_loader<data::samplers::SequentialSampler>(numbers_below(6));
  EXPECT_FAILS(restore(directory / "x", larger), MismatchError,
               "saved '5 samples', but it is '6 samples'");
}

TEST(DataLoader, GoesOnWithAnotherBatchSizeButNotOnAnotherRank) {
  const TempDirectory directory;
  const auto make = [](size_t rank, size_t batch_size) {
    return torchcairn::make_data_loader(
        numbers_below(40), data::samplers::DistributedSequentialSampler(40, 2, rank),
        data::DataLoaderOptions(batch_size).workers(2).drop_last(true));
  };
  const auto first = make(0, 2);
  *first->begin();
  save(directory / "x", first);

  const auto wider = make(0, 3);
  restore(directory / "x", wider);
  std::vector<at::Tensor> batches;
  for (const data::TensorExample& batch : *wider) batches.push_back(batch.data);
  EXPECT_TRUE(at::stack(batches).equal(at::arange(2, 20).view({6, 3})));

  const auto other = make(1, 2);
  EXPECT_FAILS(restore(directory / "x", other), MismatchError, "rank 1 of 2");
}

}  // namespace
}  // namespace torchcairn::test
