// An actor-critic learns to keep a point near zero. It starts from weights that Python wrote with
// torch.save. Kill it at any moment: the same command goes on, and ends bit for bit like an
// unbroken run.
//
//   actor_critic RUN_DIRECTORY START.pt STEPS
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torchcairn/torchcairn.h>

#include <iostream>
#include <random>

namespace {

namespace nn = torch::nn;

struct AgentImpl : nn::Cloneable<AgentImpl> {
  AgentImpl() { AgentImpl::reset(); }

  void reset() override {
    const nn::Linear trunk(2, 16);
    actor = register_module("actor", nn::Sequential(trunk, nn::Tanh(), nn::Linear(16, 2)));
    critic = register_module("critic", nn::Sequential(trunk, nn::Tanh(), nn::Linear(16, 1)));
  }

  nn::Sequential actor;
  nn::Sequential critic;
};
TORCH_MODULE(Agent);

enum class Push : uint8_t { kLeft, kRight };

struct Transition {
  torch::Tensor before;
  torch::Tensor after;
  Push push = Push::kLeft;
  float reward = 0;
};

}  // namespace

template <>
struct torchcairn::StateTraits<Transition> {
  static State state(Transition& it) {
    return {
        {"before", &it.before}, {"after", &it.after}, {"push", &it.push}, {"reward", &it.reward}};
  }
};

namespace {

struct Trainer {
  void act() {
    const torch::NoGradGuard no_grad;
    const auto push = Push(agent->actor->forward(position).softmax(0).multinomial(1).item<int>());
    const float speed = position[1].item<float>() + (push == Push::kLeft ? -0.1F : 0.1F);
    const float place = position[0].item<float>() + speed + wind(engine);
    replay.push_back({position, torch::tensor({place, speed}), push, -std::abs(place)});
    if (replay.size() > 64) replay.pop_front();
    rewards.push_back(replay.back().reward);
    position = std::abs(place) > 2 ? start : replay.back().after;
  }

  void learn() {
    const Transition& sample = replay[engine() % replay.size()];
    const torch::Tensor advantage = sample.reward +
                                    0.9 * target->critic->forward(sample.after).detach() -
                                    agent->critic->forward(sample.before);
    const torch::Tensor chosen =
        agent->actor->forward(sample.before).log_softmax(0)[int(sample.push)];
    optimizer.zero_grad();
    (advantage.square() - chosen * advantage.detach()).sum().backward();
    optimizer.step();
    scheduler.step();
  }

  void update_target() { target = std::dynamic_pointer_cast<AgentImpl>(agent->clone()); }

  Agent agent;
  Agent target{nullptr};
  torch::optim::Adam optimizer{agent->parameters(), 1e-2};
  torch::optim::StepLR scheduler{optimizer, 50, 0.8};
  const torch::Tensor start = torch::tensor({1.0F, 0.0F});
  torch::Tensor position = start;
  std::deque<Transition> replay;
  std::vector<float> rewards;
  std::mt19937 engine{0};  // NOLINT(*-random-generator-seed): runs are to be alike.
  std::normal_distribution<float> wind{0, 0.05F};

  const torchcairn::State state = {{"model", agent},         {"target", &target},
                                   {"optimizer", optimizer}, {"scheduler", scheduler},
                                   {"position", &position},  {"replay", &replay},
                                   {"rewards", &rewards},    {"engine", engine},
                                   {"wind", wind},           {"rng", torchcairn::rng()}};
};

void train(const std::string& directory, const std::string& first_weights, int64_t step_count) {
  at::manual_seed(0);
  Trainer trainer;
  torchcairn::Manager manager(directory, trainer.state, {.keep_last = 2, .every_steps = 3});
  const std::optional<int64_t> last = manager.restore();
  if (!last) torchcairn::warm_start(first_weights, trainer.agent);
  for (int64_t step = last.value_or(0) + 1; step <= step_count; ++step) {
    if (step % 20 == 1) trainer.update_target();
    trainer.act();
    trainer.learn();
    manager.save(step);
    std::cout << "step " << step << '\n' << std::flush;
  }
  manager.close();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: actor_critic RUN_DIRECTORY START.pt STEPS\n";
    return 2;
  }
  try {
    train(argv[1], argv[2], std::stoll(argv[3]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
