#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include "adapters/describer.h"
#include "adapters/private_member.h"

namespace torchcairn {

using torch::optim::LRScheduler;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

struct StepCountTag : MemberTag<StepCountTag, unsigned LRScheduler::*> {};
struct BestTag : MemberTag<BestTag, float Plateau::*> {};
struct CooldownTag : MemberTag<CooldownTag, int Plateau::*> {};
struct EpochTag : MemberTag<EpochTag, int Plateau::*> {};
struct BadEpochsTag : MemberTag<BadEpochsTag, int Plateau::*> {};
template struct MemberAccess<StepCountTag, &LRScheduler::step_count_>;
template struct MemberAccess<BestTag, &Plateau::best>;
template struct MemberAccess<CooldownTag, &Plateau::cooldown_counter>;
template struct MemberAccess<EpochTag, &Plateau::last_epoch>;
template struct MemberAccess<BadEpochsTag, &Plateau::num_bad_epochs>;

State State::scheduler_of(LRScheduler& scheduler, std::optional<State> archive) {
  Items items = {{"step_count", &(scheduler.*pointer_to(StepCountTag()))}};
  if (archive) items.emplace_back("archive", std::move(*archive));
  return dict(std::move(items));
}

// Under the names that Python's has.
State::State(Plateau& scheduler)
    : State(dict({{"best", &(scheduler.*pointer_to(BestTag()))},
                  {"cooldown_counter", &(scheduler.*pointer_to(CooldownTag()))},
                  {"last_epoch", &(scheduler.*pointer_to(EpochTag()))},
                  {"num_bad_epochs", &(scheduler.*pointer_to(BadEpochsTag()))}})) {}

}  // namespace torchcairn
