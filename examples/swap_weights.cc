// Serves a TorchScript model, and swaps in the "model" of each training checkpoint in turn without
// loading the model again. It prints the output for one input after each swap.
//
//   swap_weights MODEL.pt INPUT_WIDTH CHECKPOINT...
#include <torch/csrc/jit/serialization/import.h>
#include <torchcairn/torchcairn.h>

#include <iomanip>
#include <iostream>
#include <span>

namespace {

void serve(const std::string& model_file, int64_t width, std::span<char*> checkpoints) {
  torch::jit::Module model = torch::jit::load(model_file);
  model.eval();
  for (const std::string checkpoint : checkpoints) {
    try {
      torchcairn::restore(checkpoint, {{"model", model}}, {.select = {"model"}, .atomic = true});
    } catch (const torchcairn::CheckpointError& error) {
      std::cerr << "could not swap: " << error.what() << '\n';
    }
    const at::Tensor output = model.forward({at::ones({1, width})}).toTensor();
    std::cout << std::setprecision(17) << output.sum().item<double>() << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4) {
    std::cerr << "usage: swap_weights MODEL.pt INPUT_WIDTH CHECKPOINT...\n";
    return 2;
  }
  try {
    serve(argv[1], std::stoll(argv[2]), std::span(argv, argc).subspan(3));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
