// LibTorch's schedulers. The stock ones are stored as Python's of the same names are.
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <torch/optim/schedulers/step_lr.h>

#include "adapters/describer.h"
#include "adapters/private_member.h"

namespace torchcairn {

using torch::optim::LRScheduler;
using torch::optim::StepLR;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

struct StepCountTag : MemberTag<StepCountTag, unsigned LRScheduler::*> {};
struct RatesTag : MemberTag<RatesTag, std::vector<double> (LRScheduler::*)() const> {};
struct StepSizeTag : MemberTag<StepSizeTag, const unsigned StepLR::*> {};
struct GammaTag : MemberTag<GammaTag, const double StepLR::*> {};
struct BestTag : MemberTag<BestTag, float Plateau::*> {};
struct CooldownTag : MemberTag<CooldownTag, int Plateau::*> {};
struct EpochTag : MemberTag<EpochTag, int Plateau::*> {};
struct BadEpochsTag : MemberTag<BadEpochsTag, int Plateau::*> {};
template struct MemberAccess<StepCountTag, &LRScheduler::step_count_>;
template struct MemberAccess<RatesTag, &LRScheduler::get_current_lrs>;
template struct MemberAccess<StepSizeTag, &StepLR::step_size_>;
template struct MemberAccess<GammaTag, &StepLR::gamma_>;
template struct MemberAccess<BestTag, &Plateau::best>;
template struct MemberAccess<CooldownTag, &Plateau::cooldown_counter>;
template struct MemberAccess<EpochTag, &Plateau::last_epoch>;
template struct MemberAccess<BadEpochsTag, &Plateau::num_bad_epochs>;

namespace {

// Python's constructor takes a step and LibTorch's does not. With that difference in their counts,
// both lower the rate in the same calls to come.
State step_lr_state(StepLR& scheduler) {
  unsigned& count = scheduler.*pointer_to(StepCountTag());
  const auto current = [&] {
    return State{{"step_size", scheduler.*pointer_to(StepSizeTag())},
                 {"gamma", scheduler.*pointer_to(GammaTag())},
                 {"last_epoch", int64_t{count} - 1},
                 {"_last_lr", (scheduler.*pointer_to(RatesTag()))()}};
  };
  const auto accept = [&](const State& saved) -> Assignment {
    if (saved.contains("step_count")) return detail::fit(counts_of(scheduler), saved);
    if (!saved.contains("step_size"))
      throw MismatchError("it was not saved from a StepLR. Exclude it, or keep it with carried()");
    const auto steps = from_value<unsigned>(int64_t{saved["last_epoch"].as<int>()} + 1);
    return [&count, steps] { count = steps; };
  };
  return detail::variable(current, accept);
}

// Python's has its settings too, which in C++ are the program's.
State plateau_state(Plateau& scheduler) {
  State counts = counts_of(scheduler);
  return detail::variable([counts] { return counts; },
                          [counts](const State& saved) {
                            std::vector<Assignment> steps;
                            for (const auto& [name, count] : counts.items())
                              steps.push_back(detail::fit(count, saved[name], name));
                            return detail::all_of(std::move(steps));
                          });
}

State subclass_state(const State& counts, std::optional<State> archive, bool has_members) {
  State::Items items = counts.items();
  if (archive) items.emplace_back("archive", std::move(*archive));
  if (archive || !has_members) return State::dict(std::move(items));
  return unsupported(
      "it is a scheduler whose class may have members of its own, which would be lost. If those "
      "never change, pass torchcairn::counts_of(scheduler). Else list them beside that, or give "
      "it save() and load()");
}

}  // namespace

State counts_of(LRScheduler& scheduler) {
  return {{"step_count", &(scheduler.*pointer_to(StepCountTag()))}};
}

State counts_of(Plateau& scheduler) {
  return {{"best", &(scheduler.*pointer_to(BestTag()))},
          {"cooldown_counter", &(scheduler.*pointer_to(CooldownTag()))},
          {"last_epoch", &(scheduler.*pointer_to(EpochTag()))},
          {"num_bad_epochs", &(scheduler.*pointer_to(BadEpochsTag()))}};
}

State detail::scheduler_of(LRScheduler& scheduler, SchedulerClass named) {
  auto* const step_lr = dynamic_cast<StepLR*>(&scheduler);
  if (typeid(scheduler) == typeid(StepLR)) return step_lr_state(*step_lr);
  const size_t stock_size = step_lr != nullptr ? sizeof(StepLR) : sizeof(LRScheduler);
  return subclass_state(counts_of(scheduler), std::move(named.archive),
                        typeid(scheduler) != named.type || named.size > stock_size);
}

// A subclass's member could lie in the padding at its end, so the size tells nothing.
State detail::scheduler_of(Plateau& scheduler, SchedulerClass named) {
  if (typeid(scheduler) == typeid(Plateau)) return plateau_state(scheduler);
  return subclass_state(counts_of(scheduler), std::move(named.archive), /*has_members=*/true);
}

}  // namespace torchcairn
