// Trains with a shuffling DataLoader, dropout, a scheduler and an average of the weights. Kill it
// at any moment: the same command goes on inside the epoch, and ends bit for bit like an unbroken
// run.
//
//   resuming_trainer RUN_DIRECTORY EPOCHS
#include <torch/data/datasets.h>
#include <torch/data/transforms/stack.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torchcairn/data_loader.h>
#include <torchcairn/torchcairn.h>

#include <iostream>

namespace {

namespace data = torch::data;

void update_average(std::vector<torch::Tensor>& average,
                    const std::vector<torch::Tensor>& weights) {
  const torch::NoGradGuard no_grad;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (i == average.size()) average.push_back(weights[i].clone());
    average[i] = average[i].lerp(weights[i], 0.1);
  }
}

void train(const std::string& directory, int epoch_count) {
  constexpr int64_t kSamples = 640;
  at::manual_seed(0);
  torch::nn::Sequential model(torch::nn::Linear(1, 32), torch::nn::Tanh(), torch::nn::Dropout(0.1),
                              torch::nn::Linear(32, 1));
  torch::optim::AdamW optimizer(model->parameters(), 1e-2);
  torch::optim::StepLR scheduler(optimizer, 7, 0.9);
  const auto samples = data::datasets::TensorDataset(torch::randn({kSamples, 1}))
                           .map(data::transforms::Stack<data::TensorExample>());
  const auto loader = torchcairn::make_data_loader(samples, data::DataLoaderOptions(16).workers(2));
  std::vector<torch::Tensor> average;
  int epoch = 0;

  const torchcairn::State state = {{"model", model},          {"optimizer", optimizer},
                                   {"scheduler", scheduler},  {"loader", loader},
                                   {"average", &average},     {"epoch", &epoch},
                                   {"rng", torchcairn::rng()}};
  torchcairn::Manager manager(directory, state, {.keep_last = 2});
  int64_t step = manager.restore().value_or(0);
  for (; epoch < epoch_count; ++epoch) {
    for (const data::TensorExample& batch : *loader) {
      optimizer.zero_grad();
      torch::mse_loss(model->forward(batch.data), batch.data.sin()).backward();
      optimizer.step();
      scheduler.step();
      update_average(average, model->parameters());
      manager.save(++step);
      std::cout << "step " << step << '\n' << std::flush;
    }
  }
  manager.close();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: resuming_trainer RUN_DIRECTORY EPOCHS\n";
    return 2;
  }
  try {
    train(argv[1], std::stoi(argv[2]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
