#include "torchcairn/manager.h"

#include <ATen/DeviceAccelerator.h>

#include "adapters/lent_memory.h"
#include "adapters/restoration.h"
#include "base/log.h"
#include "base/text.h"
#include "manager/epoch_loop.h"

namespace torchcairn {

namespace {

// An empty state is there to be replaced by set_state().
std::function<LiveState()> describer_for_check(const State& state) {
  const State::Contents& contents = state.contents();
  if (!contents.describe && contents.children.empty()) return {};
  return [&state] { return describe(state, Purpose::kLook).live; };
}

}  // namespace

Manager::Manager(std::optional<std::string> directory, State state, ManagerOptions options)
    : core_(std::make_unique<ManagerCore>(std::move(directory), std::move(options),
                                          describer_for_check(state))),
      state_(std::move(state)) {}

Manager::~Manager() {
  try {
    close();
  } catch (const std::exception& error) {
    log_lost_save(error.what());
  }
}

void Manager::set_state(State state) {
  const std::scoped_lock turn(core_->turn());
  state_ = std::move(state);
}

std::optional<int64_t> Manager::restore(std::optional<int64_t> step, RestoreOptions options) {
  const std::scoped_lock turn(core_->turn());
  return restore_in_turn(step, std::move(options));
}

std::optional<int64_t> Manager::restore_in_turn(std::optional<int64_t> step,
                                                RestoreOptions options) {
  const RestoreOptions merged = core_->restore_options(options);
  StateRestoration restoration(state_, merged);
  std::optional<Restored> restored =
      core_->restore(step, restoration.describer(), restoration.request());
  restore_options_ = std::move(options);
  if (!restored) return std::nullopt;
  Status status = restoration.finish(std::move(*restored));
  if (status != statuses_.back()) statuses_.push_back(std::move(status));
  return core_->restored()->step;
}

const Status& Manager::status() const {
  const std::scoped_lock turn(core_->turn());
  return statuses_.back();
}

bool Manager::save(int64_t step, const Metrics& metrics, const StepOptions& options) {
  const std::scoped_lock turn(core_->turn());
  return save_if(core_->step_is_due(step, options.force), metrics,
                 {.metadata = options.metadata, .assets = options.assets});
}

bool Manager::save_recovery(int64_t epoch, int64_t batch, bool force) {
  const std::scoped_lock turn(core_->turn());
  return save_if(core_->recovery_is_due({epoch, batch}, force));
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
  if (!at::accelerator::getAccelerator()) return;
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

std::vector<int64_t> Manager::steps() const { return core_->history().steps(); }
std::optional<int64_t> Manager::latest_step() const { return core_->history().latest_step(); }

std::optional<int64_t> Manager::best_step() const { return core_->best().step; }
std::optional<double> Manager::best_metric() const { return core_->best().metric; }

std::string Manager::path(int64_t step) const { return core_->path(step); }

std::optional<std::string> Manager::directory() const {
  return core_->directory() ? std::optional(core_->directory()->path()) : std::nullopt;
}

void Manager::wait_for_snapshot() const {
  if (const std::shared_ptr<BackgroundSave> save = core_->in_flight()) save->wait_for_snapshot();
  end_finished_loans();
}

void Manager::wait() {
  const std::scoped_lock turn(core_->turn());
  wait_for_snapshot();
  core_->wait();
}

void Manager::close() {
  const std::scoped_lock turn(core_->turn());
  core_->close(/*is_unwinding=*/std::uncaught_exceptions() > 0);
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
  const std::scoped_lock turn(manager_.core_->turn());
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
