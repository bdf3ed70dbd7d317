// Answers requests on four threads with the newest weights of a run, until that has reached
// LAST_STEP. It prints each new answer with its step.
//
//   server RUN LAST_STEP               a torch::nn model
//   server RUN LAST_STEP MODEL.pt      a TorchScript model
//   server RUN LAST_STEP MODEL.pt2     an AOTInductor package
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torchcairn/torchcairn.h>

#include <iomanip>
#include <iostream>
#include <syncstream>
#include <thread>

namespace {

constexpr int kThreads = 4;
constexpr int64_t kWidth = 16;

using Package = torch::inductor::AOTIModelPackageLoader;

at::Tensor answer(torch::nn::Sequential& model, const at::Tensor& input) {
  return model->forward(input);
}
at::Tensor answer(torch::jit::Module& model, const at::Tensor& input) {
  return model.forward({input}).toTensor();
}
at::Tensor answer(std::shared_ptr<Package>& model, const at::Tensor& input) {
  return model->run({input})[0];
}

void answer_requests(auto& follower, int64_t last_step) {
  const c10::InferenceMode no_gradients;
  for (std::pair<int64_t, double> last = {-1, 0}; last.first < last_step;) {
    const auto model = follower.lease();  // Its weights stay the same until the end of this scope.
    const at::Tensor output = answer(*model, at::ones({1, kWidth}));
    const std::pair found(model.step(), output.sum().item<double>());
    if (std::exchange(last, found) == found) continue;
    std::osyncstream(std::cout) << found.first << ' ' << std::setprecision(17) << found.second
                                << '\n'
                                << std::flush;
  }
}

void serve(const std::string& run, int64_t last_step, const auto& make_model) {
  torchcairn::Follower follower(run, make_model, {.poll_seconds = 0.005});
  if (!follower.wait()) throw std::runtime_error("the run has not begun");
  std::vector<std::jthread> threads;
  for (int i = 0; i < kThreads; ++i)
    threads.emplace_back([&] { answer_requests(follower, last_step); });
}

torch::nn::Sequential make_module() {
  namespace nn = torch::nn;
  return nn::Sequential(nn::Linear(kWidth, kWidth), nn::ReLU(), nn::Linear(kWidth, kWidth),
                        nn::ReLU(), nn::Linear(kWidth, 2));
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 2 && arguments.size() != 3) {
    std::cerr << "usage: server RUN LAST_STEP [MODEL.pt | MODEL.pt2]\n";
    return 2;
  }
  try {
    const std::string& run = arguments[0];
    const std::string& file = arguments.back();
    const int64_t last_step = std::stoll(arguments[1]);
    if (arguments.size() == 2) {
      serve(run, last_step, make_module);
    } else if (file.ends_with(".pt2")) {
      serve(run, last_step,
            [&] { return std::make_shared<Package>(file, "model", false, kThreads); });
    } else {
      serve(run, last_step, [&] { return torch::jit::load(file); });
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
