// A program without Python, which takes turns with the Python tests. See main() for its commands.
#include <ATen/Parallel.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <torch/optim/schedulers/step_lr.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "models.h"
#include "torchcairn/torchcairn.h"

namespace torchcairn::test {
namespace {

using Arguments = std::vector<std::string>;

// For each optimizer: restores <name>-python, saves it untouched, trains two steps and saves that.
void continue_training(const std::string& directory, const Arguments& names) {
  for (const std::string& name : names) {
    const std::string stem = std::string(directory).append("/").append(name);
    torch::nn::Sequential model = small_model(1);
    const auto optimizer = make_optimizer(name, model->parameters());
    int step = 0;
    uint64_t seed = 0;
    std::map<std::string, std::vector<double>> history;
    State::Items items = {{"model", model}, {"optimizer", optimizer}, {"step", &step},
                          {"seed", &seed},  {"history", &history},    {"rng", rng()}};
    if (inspect(stem + "-python").values.contains("scheduler.last_epoch"))
      items.emplace_back("scheduler", carried());
    const State state = State::dict(items);

    restore(stem + "-python", state);
    save(stem + "-received", state);
    train(model, *optimizer, step, step + 2);
    step += 2;
    history["draws"].push_back(at::rand({}).item<double>());
    save(stem + "-trained", state);
  }
}

// Prints what each method returns for one string.
void call_methods(const std::string& file, const std::string& argument, const Arguments& methods) {
  const torch::jit::Module model = torch::jit::load(file);
  for (const std::string& method : methods) {
    try {
      std::cout << model.get_method(method)({argument}) << '\n';
    } catch (const std::exception& error) {
      rethrow_typed(error);
      throw;
    }
  }
}

// Lets a background save fail, as on a full disk, and ends in the way that `how` names.
void lose_save(const std::string& path, const std::string& how) {
  const rlimit limit = {1 << 16, 1 << 16};
  if (std::signal(SIGXFSZ, SIG_IGN) == SIG_ERR || setrlimit(RLIMIT_FSIZE, &limit) != 0)
    throw std::runtime_error("cannot limit the size of files");
  const at::Tensor large = at::ones(1 << 20);
  if (how == "handle") {
    save_async(path, large);
  } else if (how == "static-manager") {
    static Manager manager(path, large);
    manager.save(1);
  } else if (how == "heard") {
    Manager manager(path, large);
    manager.save(1);
    try {
      manager.wait();
    } catch (const StorageError& error) {
      std::cout << error.what() << '\n';
    }
  } else {
    Manager(path, large).save(1);
  }
  if (how != "fork") return;
  if (fork() == 0) return;
  int status = -1;
  wait(&status);
  std::cout << "the child's status is " << status << '\n';
}

// Restores two schedulers and some data, takes `count` steps, and saves.
void continue_schedule(const std::string& from, const std::string& to, int count) {
  namespace optim = torch::optim;
  const torch::nn::Linear trunk(2, 2);
  const torch::nn::Sequential model(trunk, trunk);
  optim::SGD optimizer(model->parameters(), 1.0);
  optim::StepLR steps(optimizer, 4, 0.5);
  optim::ReduceLROnPlateauScheduler plateau(optimizer, optim::ReduceLROnPlateauScheduler::min, 0.25,
                                            2);
  std::vector<double> rates;
  at::Tensor graph;
  const State state = {{"model", model},     {"optimizer", optimizer}, {"steps", steps},
                       {"plateau", plateau}, {"rates", &rates},        {"graph", &graph}};
  restore(from, state);
  for (int i = 0; i < count; ++i) {
    steps.step();
    plateau.step(1);
    rates.push_back(optimizer.param_groups()[0].options().get_lr());
  }
  save(to, state);
  save(to + "-counts", {{"steps", counts_of(steps)}});
}

constexpr int kRanks = 2;

// `address` is a file's path, or the port of a store on this machine.
c10::intrusive_ptr<c10d::Store> connect(const std::string& address) {
  if (address.starts_with('/')) return c10::make_intrusive<c10d::FileStore>(address, kRanks);
  c10d::TCPStoreOptions options;
  options.port = std::stoi(address);
  return c10::make_intrusive<c10d::TCPStore>("127.0.0.1", options);
}

// Takes a Linear(6, 5) and its AdamW by columns, makes one step with gradients of one, and saves.
void reshard(const std::string& from, const std::string& to, const std::string& address, int rank) {
  const std::shared_ptr<Group> group = store_group(connect(address), rank, kRanks);
  const Layout columns = Layout::parse("[Shard(1)] on tp=2");
  const torch::nn::Linear model(3, 5);
  torch::optim::AdamW optimizer(model->parameters());
  int cursor = 100 + rank;
  const State state = {{"optimizer", optimizer},
                       {"model", with_shards(model, {{"weight", {{5, 6}, columns, rank}}})},
                       {"cursor", per_rank(&cursor, Resize::kWrap)}};

  restore(from, state, {.group = group});
  for (const at::Tensor& parameter : model->parameters())
    parameter.mutable_grad() = at::ones_like(parameter);
  optimizer.step();
  cursor += 10;
  Manager manager(to, state, {.save = {.group = group, .check_replicas = true}});
  manager.save(1);
  manager.close();
}

// Gives the ops a group to name.
void call_on_rank(const std::string& file, const std::string& path, const std::string& address,
                  int rank) {
  const auto group = c10::make_intrusive<c10d::ProcessGroup>(connect(address), rank, kRanks);
  c10d::register_process_group("world", group);
  torch::jit::load(file).forward({path, rank, "world"});
}

}  // namespace
}  // namespace torchcairn::test

int main(int argc, char** argv) {
  using namespace torchcairn::test;
  const Arguments given(argv + 1, argv + argc);
  at::set_num_threads(1);
  try {
    const std::string& command = given.at(0);
    if (command == "train") {
      continue_training(given.at(1), {given.begin() + 2, given.end()});
    } else if (command == "schedule") {
      continue_schedule(given.at(1), given.at(2), std::stoi(given.at(3)));
    } else if (command == "call") {
      call_methods(given.at(1), given.at(2), {given.begin() + 3, given.end()});
    } else if (command == "save-and-leave") {
      torchcairn::save_async(given.at(1), at::ones(8 << 20));
    } else if (command == "lose-save") {
      lose_save(given.at(1), given.at(2));
    } else if (command == "reshard") {
      reshard(given.at(1), given.at(2), given.at(3), std::stoi(given.at(4)));
    } else if (command == "call-on-rank") {
      call_on_rank(given.at(1), given.at(2), given.at(3), std::stoi(given.at(4)));
    } else {
      throw std::invalid_argument("there is no command " + command);
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
