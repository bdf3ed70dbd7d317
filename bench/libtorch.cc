// The C++ API beside torch::save and torch::load, and what a follower's switch costs a request.
//
//   bench_libtorch DIRECTORY ROUNDS
#include <fcntl.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/serialize.h>
#include <torchcairn/torchcairn.h>
#include <unistd.h>

#include <filesystem>
#include <iomanip>
#include <iostream>
#include <thread>

#include "base/stopwatch.h"

namespace {

namespace fs = std::filesystem;
using torchcairn::Stopwatch;

constexpr int64_t kWidth = 2048;  // A layer has 16.8 MB.

torch::nn::Sequential layers(int64_t count, int64_t width = kWidth) {
  torch::nn::Sequential model;
  for (int64_t i = 0; i < count; ++i) model->push_back(torch::nn::Linear(width, width));
  return model;
}

void make_durable(const fs::path& path) {
  const int file = open(path.c_str(), O_RDONLY);  // NOLINT(*-vararg)
  fsync(file);
  close(file);
}

double quantile(std::vector<double> samples, double part) {
  std::ranges::sort(samples);
  return samples.at(static_cast<size_t>(part * static_cast<double>(samples.size() - 1)));
}

struct Entrant {
  std::string name;
  std::function<void()> run;
  std::vector<double> seconds{};
};

void compare(const std::string& title, std::vector<Entrant> entrants, int rounds,
             const std::function<void()>& prepare, const std::function<void()>& check) {
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < entrants.size(); ++i) {
      Entrant& entrant = entrants[(i + round) % entrants.size()];
      prepare();
      const Stopwatch stopwatch;
      entrant.run();
      entrant.seconds.push_back(stopwatch.seconds());
      check();
    }
  }
  std::cout << '\n' << title << '\n' << std::fixed << std::setprecision(3);
  for (const Entrant& entrant : entrants) {
    const double median = quantile(entrant.seconds, 0.5);
    std::cout << "  " << entrant.name << ": " << median << " s, "
              << median / quantile(entrants[0].seconds, 0.5) << "x\n";
  }
}

void save_and_restore(const fs::path& directory, const std::string& title,
                      torch::nn::Sequential model, int rounds) {
  torch::optim::Adam optimizer(model->parameters());
  for (at::Tensor& parameter : model->parameters()) parameter.mutable_grad() = parameter.detach();
  optimizer.step();
  optimizer.zero_grad();
  const torchcairn::State state = {{"model", model}, {"optimizer", optimizer}};
  const auto each_tensor = [&](const auto& visit) {
    for (const at::Tensor& parameter : model->parameters()) {
      auto& slots = dynamic_cast<torch::optim::AdamParamState&>(
          *optimizer.state().at(parameter.unsafeGetTensorImpl()));
      for (const at::Tensor& it : {parameter.detach(), slots.exp_avg(), slots.exp_avg_sq()})
        visit(it);
    }
  };
  const auto sums = [&] {
    std::vector<double> found;
    each_tensor([&](const at::Tensor& it) { found.push_back(it.sum().item<double>()); });
    return found;
  };
  const std::vector<double> expected = sums();
  const std::string ours = directory / "ours";
  const std::string weights = directory / "model.pt";
  const std::string slots = directory / "optimizer.pt";

  const auto save_ours = [&] { torchcairn::save(ours, state); };
  const auto save_theirs = [&] {
    torch::save(model, weights);
    torch::save(optimizer, slots);
    for (const fs::path path : {weights, slots, directory.string()}) make_durable(path);
  };
  const auto clear = [&] {
    for (const std::string& path : {ours, weights, slots}) fs::remove_all(path);
    sync();
  };
  compare(title + ", durable save", {{"torchcairn", save_ours}, {"torch::save", save_theirs}},
          rounds, clear, [] {});
  clear();
  save_ours();
  save_theirs();
  const auto load_theirs = [&] {
    torch::load(model, weights);
    optimizer.state().clear();
    torch::load(optimizer, slots);
  };
  compare(
      title + ", restore, warm cache",
      {{"torchcairn", [&] { torchcairn::restore(ours, state); }}, {"torch::load", load_theirs}},
      rounds, [&] { each_tensor([](const at::Tensor& it) { it.zero_(); }); },
      [&] {
        if (sums() != expected) throw std::runtime_error("the restored values are wrong");
      });
  clear();
}

void numbers_beside_a_tensor(const fs::path& directory, int rounds) {
  constexpr int64_t kCount = 10'000'000;
  std::vector<float> numbers(kCount, 0.25F);
  const at::Tensor tensor = at::full({kCount}, 0.25F);
  const std::array<torchcairn::State, 2> states = {&numbers, tensor};
  const auto both = [&](const auto& call) -> std::vector<Entrant> {
    return {{"a tensor", [&, call] { call(directory / "tensor", states[1]); }},
            {"a vector", [&, call] { call(directory / "vector", states[0]); }}};
  };
  torchcairn::SaveHandle handle;
  compare(
      "10 million floats, stall of a background save",
      both(
          [&](const fs::path& path, const auto& it) { handle = torchcairn::save_async(path, it); }),
      rounds, [] {}, [&] { handle.wait(); });
  compare(
      "10 million floats, restore",
      both([](const fs::path& path, const auto& it) { torchcairn::restore(path, it); }), rounds,
      [&] { numbers.back() = 0, tensor[-1] = 0; },
      [&] {
        if (numbers.back() + tensor[-1].item<float>() != 0.25F)
          throw std::runtime_error("the restored values are wrong");
      });
  for (const char* name : {"tensor", "vector"}) fs::remove_all(directory / name);
}

// All that a request does with a follower is to take a lease and to end it.
void switch_under_load(const fs::path& run, int64_t layer_count, int switches) {
  const torch::nn::Sequential trained = layers(layer_count);
  torchcairn::Manager manager(run, trained, {.keep_last = 1, .background = false});
  manager.save(0);
  torchcairn::Follower follower(run, [&] { return layers(layer_count); }, {.poll_seconds = {}});
  constexpr int kThreads = 4;
  std::array<std::vector<double>, kThreads> pauses;
  std::atomic<bool> is_switching = false;
  std::vector<std::jthread> requests;
  for (std::vector<double>& own : pauses) {
    requests.emplace_back([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(200))) {
        const Stopwatch stopwatch;
        follower.lease();
        if (is_switching) own.push_back(stopwatch.seconds());
      }
    });
  }
  for (int step = 1; step <= switches; ++step) {
    for (const at::Tensor& parameter : trained->parameters()) parameter.detach().add_(1);
    manager.save(step);
    is_switching = true;
    follower.refresh();
    const auto served = follower.lease();
    is_switching = false;
    if (!std::ranges::equal((*served)->parameters(), trained->parameters(), at::equal))
      throw std::runtime_error("the served values are wrong");
  }
  requests.clear();
  std::vector<double> all;
  for (const std::vector<double>& own : pauses) all.insert(all.end(), own.begin(), own.end());
  std::cout << "\nleases during " << switches << " switches of " << layer_count
            << " layers: " << all.size() << ", median " << quantile(all, 0.5) * 1e6 << " us, 99.9% "
            << quantile(all, 0.999) * 1e6 << " us, longest " << quantile(all, 1) * 1e6 << " us\n";
  fs::remove_all(run);
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  try {
    const fs::path directory = arguments.at(0);
    const int rounds = std::stoi(arguments.at(1));
    save_and_restore(directory, "1 GB of weights with Adam", layers(60), rounds);
    save_and_restore(directory, "2,000 small layers with Adam", layers(2000, 32), rounds);
    numbers_beside_a_tensor(directory, 5 * rounds);
    for (const int64_t layer_count : {1, 60})
      switch_under_load(directory / "run", layer_count, 2 * rounds);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
