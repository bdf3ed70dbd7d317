#include "torchcairn/manager.h"

#include "adapters/restoration.h"
#include "base/log.h"
#include "base/text.h"
#include "manager/run.h"

namespace torchcairn {

Manager::Manager(std::optional<std::string> directory, State state, ManagerOptions options)
    : run_(std::make_unique<Run>(std::move(directory), std::move(options))),
      state_(std::move(state)) {}

Manager::~Manager() {
  try {
    close();
  } catch (const std::exception& error) {
    log_warning(cat("the last background save failed: ", error.what()));
  }
}

void Manager::set_state(State state) {
  const std::scoped_lock turn(run_->turn());
  state_ = std::move(state);
}

std::optional<int64_t> Manager::restore(std::optional<int64_t> step, RestoreOptions options) {
  const std::scoped_lock turn(run_->turn());
  return restore_in_turn(step, std::move(options));
}

std::optional<int64_t> Manager::restore_in_turn(std::optional<int64_t> step,
                                                RestoreOptions options) {
  options.group = run_->options().save.group;
  options.timeout = run_->options().save.timeout;
  restore_options_ = options;
  StateRestoration restoration(state_, std::move(options));
  std::optional<Restored> restored =
      run_->restore(step, restoration.describer(), restoration.request());
  if (!restored) return std::nullopt;
  Status status = restoration.finish(std::move(*restored));
  if (status != statuses_.back()) statuses_.push_back(std::move(status));
  return run_->restored()->step;
}

const Status& Manager::status() const {
  const std::scoped_lock turn(run_->turn());
  return statuses_.back();
}

bool Manager::save(int64_t step, const Metrics& metrics, const StepOptions& options) {
  const std::scoped_lock turn(run_->turn());
  return save_if(run_->step_is_due(step, options.force), metrics,
                 {.metadata = options.metadata, .assets = options.assets});
}

bool Manager::save_recovery(int64_t epoch, int64_t batch, bool force) {
  const std::scoped_lock turn(run_->turn());
  return save_if(run_->recovery_is_due({epoch, batch}, force));
}

bool Manager::save_if(bool due, const Metrics& metrics, const SaveOptions& extras) {
  if (due) run_->save([this] { return describe(state_, Purpose::kSave).live; }, metrics, extras);
  return due;
}

void Manager::report(const Metrics& metrics) {
  const std::scoped_lock turn(run_->turn());
  run_->report(metrics);
}

Manager::Epochs Manager::epochs(std::optional<int64_t> count, const std::string& name) {
  return {*this, count ? std::max<int64_t>(*count, 0) : -1, name};
}

bool Manager::should_stop() const { return run_->should_stop(); }

std::optional<Recovery> Manager::recovery() const {
  const std::scoped_lock turn(run_->turn());
  return run_->recovery();
}

std::vector<int64_t> Manager::steps() const { return run_->history().steps(); }
std::optional<int64_t> Manager::latest_step() const { return run_->history().latest_step(); }

std::optional<int64_t> Manager::best_step() const { return run_->best().step; }
std::optional<double> Manager::best_metric() const { return run_->best().metric; }

std::string Manager::path(int64_t step) const { return run_->path(step); }

std::optional<std::string> Manager::directory() const {
  return run_->directory() ? std::optional(run_->directory()->path()) : std::nullopt;
}

void Manager::wait_for_snapshot() const {
  if (const std::shared_ptr<BackgroundSave> save = run_->in_flight()) save->wait_for_snapshot();
}

void Manager::wait() {
  const std::scoped_lock turn(run_->turn());
  run_->wait();
}

void Manager::close() {
  const std::scoped_lock turn(run_->turn());
  run_->close();
}

Manager::Epochs::Epochs(Manager& manager, int64_t count, const std::string& name)
    : manager_(manager), count_(count) {
  Run& run = *manager.run_;
  const std::scoped_lock turn(run.turn());
  if (run.needs_first_restore()) manager.restore_in_turn({}, {});
  const bool restores_again = run.enter_loop(name);
  try {
    if (restores_again) manager.restore_in_turn({}, manager.restore_options_);
    epoch_ = run.next_round(count_);
  } catch (...) {
    run.leave_loop();
    throw;
  }
}

Manager::Epochs::~Epochs() {
  try {
    const std::scoped_lock turn(manager_.run_->turn());
    manager_.run_->leave_loop();
  } catch (const CheckpointError& error) {
    log_warning(cat("a loop could not be left: ", error.message()));
  }
}

void Manager::Epochs::advance() {
  const std::scoped_lock turn(manager_.run_->turn());
  manager_.save_if(manager_.run_->finish_round(*epoch_ + 1 == count_));
  epoch_ = manager_.run_->next_round(count_);
}

}  // namespace torchcairn
