// Fits a small network to a sine wave. Stop it at any moment: the same command carries on after the
// last finished epoch, and prints the losses that an unbroken run would have.
//
//   trainer RUN_DIRECTORY EPOCHS
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torchcairn/torchcairn.h>

#include <iomanip>
#include <iostream>

namespace {

double train_one_epoch(torch::nn::Sequential& model, torch::optim::Optimizer& optimizer) {
  constexpr int kBatches = 20;
  double total = 0;
  for (int batch = 0; batch < kBatches; ++batch) {
    const torch::Tensor inputs = torch::randn({32, 1});
    const torch::Tensor loss = torch::mse_loss(model->forward(inputs), inputs.sin());
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    total += loss.item<double>();
  }
  return total / kBatches;
}

void train(const std::string& directory, int64_t epoch_count) {
  at::manual_seed(0);
  torch::nn::Sequential model(torch::nn::Linear(1, 32), torch::nn::Tanh(),
                              torch::nn::Linear(32, 1));
  torch::optim::AdamW optimizer(model->parameters(), 1e-2);

  torchcairn::Manager manager(
      directory, {{"model", model}, {"optimizer", optimizer}, {"rng", torchcairn::rng()}},
      {.keep_last = 2, .keep_best = 1, .metric = "loss"});
  for (const int64_t epoch : manager.epochs(epoch_count)) {
    const double loss = train_one_epoch(model, optimizer);
    manager.report({{"loss", loss}});
    std::cout << "epoch " << epoch << ": loss " << std::setprecision(17) << loss << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: trainer RUN_DIRECTORY EPOCHS\n";
    return 2;
  }
  try {
    train(argv[1], std::stoll(argv[2]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
