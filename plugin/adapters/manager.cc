#include "torchcairn/manager.h"

#include <ATen/DeviceAccelerator.h>

#include "adapters/lent_memory.h"
#include "adapters/restoration.h"
#include "base/log.h"
#include "base/text.h"
#include "training/epoch_loop.h"
#include "training/step_offer.h"

namespace torchcairn {

namespace {

// An empty state is there to be replaced by set_state().
std::function<LiveState()> describer_for_check(const State& state) {
  const State::Contents& contents = state.contents();
  if (!contents.is_live() && contents.children.empty()) return {};
  return [&state] { return describe(state, Purpose::kLook).live; };
}

}  // namespace

Manager::Manager(std::optional<std::string> directory, State state, ManagerOptions options)
    : core_(std::make_unique<ManagerCore>(std::move(directory), std::move(options),
                                          describer_for_check(state))),
      state_(std::move(state)),
      offered_(std::make_unique<StepOffer>()) {
  if (core_->options().overhead && describer_for_check(state_)) prepare(/*is_complete=*/false);
}

Manager::~Manager() {
  try {
    close_with(/*may_use_state=*/!has_later_state_);
  } catch (const std::exception& error) {
    log_lost_save(error.what());
  }
}

void Manager::set_state(State state) {
  const std::scoped_lock turn(core_->turn());
  state_ = std::move(state);
  has_later_state_ = true;
}

std::optional<int64_t> Manager::restore(std::optional<int64_t> step, RestoreOptions options) {
  const std::scoped_lock turn(core_->turn());
  return restore_in_turn(step, std::move(options));
}

std::optional<int64_t> Manager::restore_in_turn(std::optional<int64_t> step,
                                                RestoreOptions options) {
  if (step) {
    if (const auto look = describer_for_check(state_); look && core_->has_unsaved_step())
      core_->check_unsaved_step(look);
    if (core_->unsaved_best_is_due()) save_if(true);
  }
  const RestoreOptions merged = core_->restore_options(options);
  StateRestoration restoration(state_, merged);
  std::optional<Restored> restored =
      core_->restore(step, restoration.describer(), restoration.request());
  restore_options_ = std::move(options);
  if (!restored) return std::nullopt;
  Status status = restoration.finish(std::move(*restored));
  core_->finish_restore();
  if (status != statuses_.back()) statuses_.push_back(std::move(status));
  *offered_ = {core_->restored()->step};
  return offered_->step;
}

const Status& Manager::status() const {
  const std::scoped_lock turn(core_->turn());
  return statuses_.back();
}

bool Manager::save(int64_t step, const Metrics& metrics, const StepOptions& options) {
  std::unique_lock turn(core_->turn());
  const std::optional<Position> furthest = core_->furthest();
  const bool is_late = step <= offered_->step && furthest && furthest->step == step;
  StepOffer offer =
      StepOffer{step, metrics, {.metadata = options.metadata, .assets = options.assets}}.after(
          *offered_);
  const bool has_extras = !options.metadata.is_none() || !options.assets.empty();
  const bool has_saved = core_->step_is_due(step, options.force, metrics, has_extras);
  save_if(has_saved, offer.metrics, offer.extras);
  if (!is_late) *offered_ = has_saved ? StepOffer{step} : std::move(offer).postponed();
  turn.unlock();
  announce();
  return has_saved;
}

bool Manager::save_recovery(int64_t epoch, int64_t batch, bool force) {
  std::unique_lock turn(core_->turn());
  const bool has_saved = save_if(core_->recovery_is_due({epoch, batch}, force));
  turn.unlock();
  announce();
  return has_saved;
}

bool Manager::save_if(bool due, const Metrics& metrics, const SaveOptions& extras) {
  if (due) {
    core_->save([this] { return describe(state_, Purpose::kSave).live; }, metrics, extras);
  } else {
    prepare(/*is_complete=*/true);  // The optimizers have their slots by now.
  }
  return due;
}

void Manager::prepare(bool is_complete) {
  if (!at::accelerator::getAccelerator() && !core_->options().overhead) return;
  core_->prepare([this] { return describe(state_, Purpose::kLook).live; }, is_complete);
}

void Manager::report(const Metrics& metrics) {
  const std::scoped_lock turn(core_->turn());
  core_->report(metrics);
}

Manager::Epochs Manager::epochs(std::optional<int64_t> count, const std::string& name) {
  return {*this, count, name};
}

bool Manager::should_stop() const { return core_->should_stop(); }

std::optional<Recovery> Manager::recovery() const {
  const std::scoped_lock turn(core_->turn());
  return core_->recovery();
}

std::optional<SaveCost> Manager::last_commit() const { return core_->costs().last_commit(); }

std::vector<int64_t> Manager::steps() const { return core_->history().steps(); }
std::optional<int64_t> Manager::latest_step() const { return core_->history().latest_step(); }

std::optional<int64_t> Manager::best_step() const { return core_->best().step; }
std::optional<double> Manager::best_metric() const { return core_->best().metric; }

std::optional<int64_t> Manager::last_finite_step() const { return core_->last_finite_step(); }

std::string Manager::path(int64_t step) const { return core_->path(step); }

std::optional<std::string> Manager::directory() const {
  return core_->directory() ? std::optional(core_->directory()->path()) : std::nullopt;
}

void Manager::wait_for_snapshot() const {
  if (const std::shared_ptr<BackgroundSave> save = core_->in_flight()) save->wait_for_snapshot();
  end_finished_loans();
}

void Manager::wait() {
  std::unique_lock turn(core_->turn());
  wait_for_snapshot();
  core_->wait();
  turn.unlock();
  announce();
}

void Manager::close() { close_with(/*may_use_state=*/true); }

void Manager::close_with(bool may_use_state) {
  using enum ManagerCore::Closing;
  const ManagerCore::Closing closing = std::uncaught_exceptions() > 0 ? kUnwinding : kClean;
  std::unique_lock turn(core_->turn());
  const auto look = describer_for_check(state_);
  if (may_use_state && look && closing == kClean && core_->has_unsaved_step())
    core_->check_unsaved_step(look);
  const std::optional<Failure> failure = Failure::of([&] {
    if (core_->last_step_is_due(closing)) save_if(true, offered_->metrics, offered_->extras);
  });
  core_->close(closing);
  if (failure) failure->raise();
  turn.unlock();
  announce();
  if (closing == kClean) leave_if_preempted();
}

// Without the turn, since the program's code may call the manager.
void Manager::announce() {
  if (const auto& on_commit = core_->options().on_commit)
    std::ranges::for_each(core_->costs().take_commits(), on_commit);
  core_->hand_on_signals();
  core_->missed_assets().raise();
}

// The signal would have ended the process, and the checkpoint that it asked for is safe.
void Manager::leave_if_preempted() {
  if (const std::optional<int> code = core_->take_exit_code())
    std::exit(*code);  // NOLINT(*-mt-unsafe)
}

Manager::Epochs::Epochs(Manager& manager, std::optional<int64_t> count, const std::string& name)
    : manager_(manager), loop_(std::make_unique<EpochLoop>(*manager.core_, count, name)) {
  try {
    advance();
  } catch (...) {
    leave();
    throw;
  }
}

Manager::Epochs::~Epochs() { leave(); }

void Manager::Epochs::advance() {
  using enum EpochLoop::Action;
  std::unique_lock turn(manager_.core_->turn());
  *manager_.offered_ = {};
  EpochLoop::Action action = loop_->next();
  for (; action == kRestore || action == kSave; action = loop_->next()) {
    if (action == kSave) {
      manager_.save_if(true);
    } else {
      manager_.restore_in_turn({}, manager_.restore_options_);
      manager_.prepare(/*is_complete=*/false);
    }
  }
  epoch_ = action == kRunEpoch ? std::optional(loop_->epoch()) : std::nullopt;
  turn.unlock();
  manager_.announce();
  if (!epoch_) manager_.leave_if_preempted();
}

void Manager::Epochs::leave() noexcept {
  try {
    const std::scoped_lock turn(manager_.core_->turn());
    loop_->leave();
  } catch (const CheckpointError& error) {
    log_warning(formatted("a loop could not be left: {}", error.message()));
  }
}

}  // namespace torchcairn
