#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

namespace torchcairn::test {

// The twin of small_model() in tests/python/support/helpers.py.
inline torch::nn::Sequential small_model(uint64_t seed) {
  namespace nn = torch::nn;
  at::manual_seed(seed);
  return nn::Sequential(nn::Linear(4, 8), nn::BatchNorm1d(8), nn::Tanh(), nn::Linear(8, 2));
}

// With the default options, or a rate of 1 where there is no default.
inline std::shared_ptr<torch::optim::Optimizer> make_optimizer(
    const std::string& name, const std::vector<at::Tensor>& parameters) {
  namespace optim = torch::optim;
  if (name == "SGD") return std::make_shared<optim::SGD>(parameters, 1.0);
  if (name == "Adam") return std::make_shared<optim::Adam>(parameters);
  if (name == "AdamW") return std::make_shared<optim::AdamW>(parameters);
  if (name == "RMSprop") return std::make_shared<optim::RMSprop>(parameters);
  if (name == "Adagrad") return std::make_shared<optim::Adagrad>(parameters);
  if (name == "LBFGS") return std::make_shared<optim::LBFGS>(parameters);
  throw std::invalid_argument("there is no optimizer " + name);
}

// The twin of train() there: each step's batch depends on the step's number alone.
inline void train(torch::nn::Sequential& model, torch::optim::Optimizer& optimizer, int64_t first,
                  int64_t end) {
  for (int64_t step = first; step < end; ++step) {
    const at::Tensor batch = at::randn({6, 4}, at::detail::createCPUGenerator(step));
    optimizer.step([&] {
      optimizer.zero_grad();
      const at::Tensor loss = (model->forward(batch) - 1).square().mean();
      loss.backward();
      return loss;
    });
  }
}

inline bool same_weights(const torch::nn::Sequential& a, const torch::nn::Sequential& b) {
  return std::ranges::equal(a->parameters(), b->parameters(), at::equal) &&
         std::ranges::equal(a->buffers(), b->buffers(), at::equal);
}

}  // namespace torchcairn::test
