// The C++ side of tests/python/formats/test_libtorch_files.py. See main() for its commands.
#include <torch/serialize.h>

#include <iostream>

#include "../api/models.h"
#include "torchcairn/torchcairn.h"

namespace torchcairn::test {
namespace {

namespace optim = torch::optim;
using torch::serialize::OutputArchive;

// With options far from the defaults, which the restoring side starts with.
std::shared_ptr<optim::Optimizer> tuned(const std::string& name,
                                        const std::vector<at::Tensor>& all) {
  if (name == "SGD")
    return std::make_shared<optim::SGD>(all, optim::SGDOptions(0.05).momentum(0.9).nesterov(true));
  if (name == "Adam") {
    return std::make_shared<optim::Adam>(all,
                                         optim::AdamOptions(0.02).betas({0.8, 0.9}).amsgrad(true));
  }
  if (name == "AdamW")
    return std::make_shared<optim::AdamW>(all, optim::AdamWOptions(0.02).weight_decay(0.1));
  if (name == "RMSprop") {
    return std::make_shared<optim::RMSprop>(
        all, optim::RMSpropOptions(0.002).alpha(0.9).momentum(0.5).centered(true));
  }
  if (name == "Adagrad")
    return std::make_shared<optim::Adagrad>(all, optim::AdagradOptions(0.05).lr_decay(0.1));
  // torch::save fails until its history is full.
  return std::make_shared<optim::LBFGS>(all, optim::LBFGSOptions(0.1).max_iter(2).history_size(2));
}

// Saves after three steps, with LibTorch and with torchcairn, and with torchcairn after five.
void write_run(const std::string& stem, const std::string& name) {
  torch::nn::Sequential model = small_model(0);
  const auto optimizer = tuned(name, model->parameters());
  train(model, *optimizer, 0, 3);
  torch::save(model, stem + "-model.pt");
  torch::save(*optimizer, stem + "-optimizer.pt");
  save(stem + "-3", {{"model", model}, {"optimizer", optimizer}});
  train(model, *optimizer, 3, 5);
  save(stem + "-5", {{"model", model}, {"optimizer", optimizer}});
}

void resume_run(const std::string& stem, const std::string& name) {
  torch::nn::Sequential model = small_model(1);
  const auto optimizer = make_optimizer(name, model->parameters());
  restore(stem + "-model.pt", model);
  restore(stem + "-optimizer.pt", optimizer);
  train(model, *optimizer, 3, 5);
  save(stem + "-resumed", {{"model", model}, {"optimizer", optimizer}});
}

// An archive that a trainer puts together itself. Its optimizer has two groups, and no state for
// the frozen first weight.
void write_nest(const std::string& stem) {
  torch::nn::Sequential model = small_model(0);
  model->parameters()[0].set_requires_grad(false);
  optim::Adam optimizer(model[0]->parameters(), optim::AdamOptions(0.01));
  optimizer.add_param_group({model[3]->parameters(), std::make_unique<optim::AdamOptions>(0.5)});
  train(model, optimizer, 0, 2);
  const at::Tensor best = at::arange(3.0);

  OutputArchive whole;
  OutputArchive weights;
  OutputArchive slots;
  model->save(weights);
  optimizer.save(slots);
  whole.write("model", weights);
  whole.write("optimizer", slots);
  whole.write("epoch", c10::IValue(-70000));
  whole.write("name", c10::IValue("first"));
  whole.write("losses", c10::IValue(std::vector<double>{0.5, 0.25}));
  whole.write("best", best);
  whole.save_to(stem + ".pt");
  save(stem, {{"model", model}, {"optimizer", optimizer}});
}

void write_tensors(const std::string& directory) {
  const at::Tensor grid = at::arange(24).view({2, 3, 4});
  torch::save(grid, directory + "/tensor.pt");
  torch::save(std::vector{grid.permute({2, 0, 1}), grid[1], grid.slice(2, 1, 4, 2),
                          grid[0][0].expand({3, 4}), grid.to(at::kBFloat16), grid[1][2][3],
                          at::empty({0, 2})},
              directory + "/tensors.pt");
}

}  // namespace
}  // namespace torchcairn::test

// libtorch_peer {write,resume} DIRECTORY OPTIMIZER...
int main(int count, char** words) try {
  namespace test = torchcairn::test;
  const std::vector<std::string> arguments(words + 1, words + count);
  const bool writes = arguments.at(0) == "write";
  const std::string& directory = arguments.at(1);
  for (const std::string& name : std::span(arguments).subspan(2))
    (writes ? test::write_run : test::resume_run)((directory + "/").append(name), name);
  if (!writes) return 0;
  test::write_nest(directory + "/nest");
  test::write_tensors(directory);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
