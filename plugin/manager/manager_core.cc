#include "manager/manager_core.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/snapshot_memory.h"
#include "checkpoint/state_check.h"
#include "format/names.h"
#include "graph/marks.h"
#include "group/channel.h"
#include "manager/node_tier.h"
#include "manager/settings.h"
#include "manager/step_commit.h"
#include "manager/step_index.h"

namespace torchcairn {
namespace {

// Seconds that a rank in the middle of an error waits for the others to close too.
constexpr double kUnwindingPatience = 10;

}  // namespace

ManagerCore::ManagerCore(std::optional<std::string> directory, ManagerOptions options,
                         const std::function<LiveState()>& describe)
    : options_(std::move(options)) {
  if (!directory) directory = settings_from_environment(options_);
  check_manager_options(options_);
  if (!directory) {
    log_warning(
        "the manager has no directory and TORCHCAIRN_ROOT is not set, so nothing will be saved");
    return;
  }
  directory_ = Location::resolve(*directory);
  guard_ = std::make_shared<HistoryGuard>(*directory_, options_);
  pruner_ = std::make_shared<Pruner>(*directory_);
  // Before opening, which may take long.
  if (std::vector<int> signals = signals_to_save_on(options_); !signals.empty())
    signals_ = std::make_unique<SignalWatch>(std::move(signals));
  has_checked_state_ = describe && !options_.read_only;
  if (has_checked_state_) check_state(describe, options_.save);
  open();
}

ManagerCore::~ManagerCore() {
  if (in_flight_) in_flight_->disown();
  if (checks_) checks_->finish();
}

GroupOperation ManagerCore::operation(const std::string& topic) const {
  return {options_.save.group, formatted("{} {}", topic, directory_ ? directory_->quoted() : ""),
          options_.save.timeout};
}

std::shared_ptr<BackgroundSave> ManagerCore::in_flight() const {
  const std::scoped_lock lock(in_flight_mutex_);
  return in_flight_;
}

void ManagerCore::set_in_flight(std::shared_ptr<BackgroundSave> save) {
  const std::scoped_lock lock(in_flight_mutex_);
  in_flight_ = std::move(save);
}

// Waits until this run does nothing to its directory.
void ManagerCore::settle() const {
  if (const std::shared_ptr<BackgroundSave> save = in_flight()) save->join();
  if (nodes_) nodes_->join();
  if (pruner_) pruner_->wait();
}

History ManagerCore::look(const Location& directory) const {
  if (!directory.fs().traits().is_object_store) return History::scan(directory);
  std::unique_lock lock(last_look_mutex_);
  History found = std::exchange(last_look_, {});
  lock.unlock();
  if (found.entries().empty()) found = read_index(directory);
  found.revalidate(directory);
  lock.lock();
  return last_look_ = std::move(found);
}

History ManagerCore::history() const {
  settle();
  return directory_ ? look(*directory_) : History();
}

ManagerCore::Best ManagerCore::best() const {
  const History found = history();
  const Ranking ranking = found.ranking(options_.metric, options_.mode);
  const HistoryEntry* best = found.best(ranking);
  return best == nullptr ? Best() : Best{best->position.step, best->metric(ranking.metric)};
}

std::string ManagerCore::path(int64_t step) const {
  settle();
  if (directory_ && (*directory_ / std::to_string(step) / kManifestName).stat())
    return (*directory_ / std::to_string(step)).path();
  const std::vector<int64_t> steps = history().steps();
  throw NotFoundError(formatted("the run has no step {}. It has {}", step,
                                steps.empty() ? "none" : join(steps, ", ")));
}

RestoreOptions ManagerCore::restore_options(RestoreOptions options) const {
  options.group = options_.save.group;
  options.timeout = options_.save.timeout;
  options.io = options_.save.io;
  std::ranges::copy(options_.save.exclude, std::back_inserter(options.exclude));
  return options;
}

// A lone rank that wants nothing done in the background keeps nobody waiting.
void ManagerCore::wait_for_pruning_if_blocking() const {
  const std::shared_ptr<Group>& group = options_.save.group;
  if (!options_.background && (!group || group->size() == 1)) pruner_->wait();
}

bool ManagerCore::is_writer() const {
  return !options_.read_only && (!options_.save.group || options_.save.group->rank() == 0);
}

std::optional<Recovery> ManagerCore::recovery() const {
  return restored_ && in_restored_epoch_ ? restored_->recovery : std::nullopt;
}

void ManagerCore::check_writable() const {
  if (closed_) throw InvalidArgumentError("the manager is closed");
  if (options_.read_only) throw InvalidArgumentError("the manager was opened with read_only=True");
}

bool ManagerCore::step_is_due(int64_t step, bool force) {
  if (step < 0) throw InvalidArgumentError(formatted("a step cannot be negative, but is {}", step));
  if (loops_.any_open() && step != loops_.last_step()) {
    throw InvalidArgumentError(
        "epochs() numbers and saves the steps itself. Inside it, use report() and save_recovery()");
  }
  in_restored_epoch_ = false;
  return is_due({step}, force || is_wanted(step));
}

bool ManagerCore::is_wanted(int64_t step) const {
  const std::optional<int64_t> every = options_.every_steps;
  if (!every) return !options_.every_seconds;
  // A multiple that is passed over counts too.
  const int64_t last = flying_.value_or(committed_.value_or(Position())).step;
  return step % *every == 0 || step / *every > last / *every;
}

bool ManagerCore::can_skip_at_once(int64_t step) const {
  return !options_.every_seconds && !signals_ && flying_ < Position{step} && !is_wanted(step);
}

bool ManagerCore::recovery_is_due(Recovery point, bool force) {
  if (point.epoch < 0 || point.batch < 0)
    throw InvalidArgumentError("an epoch or batch cannot be negative");
  return is_due({loops_.in_use() ? loops_.last_step() : point.epoch - 1, point}, force);
}

bool ManagerCore::is_due(const Position& position, bool wanted) {
  check_writable();
  due_.reset();
  if (!directory_) return false;
  // Ranks hear of a failure at different moments, so they raise it only where all of them wait.
  const bool may_raise_now = !options_.save.group && !(signals_ && signals_->fired());
  if (in_flight_ && (flying_ >= position || (may_raise_now && in_flight_->wait_for(0))))
    collect_save();
  if (committed_ > position) {
    throw InvalidArgumentError(formatted(
        "cannot save {}, because {} is at {} already. Call restore() to continue the run, "
        "restore(step) to roll it back, or open it with overwrite=True",
        position.to_string(), directory_->quoted(), committed_.value_or(position).to_string()));
  }
  if (options_.every_seconds || signals_) wanted = agree_if_due(position, wanted);
  if (nodes_ && stopping_ && committed_ == position) nodes_->persist_newest(options_.save.timeout);
  if (!wanted || committed_ == position) return false;
  try {
    collect_save();
    if (nodes_ && !stopping_) nodes_->make_room(position);
  } catch (const CheckpointError& error) {
    // The answer to a signal is the job's last chance to save, and makes up for the lost step.
    if (!stopping_ || error.kind() == ErrorKind::kCancelled) throw;
    log_warning(formatted("an earlier background save failed: {}", error.message()));
  }
  due_ = position;
  return true;
}

// By rank 0's clock, and any rank's signal.
bool ManagerCore::agree_if_due(const Position& position, bool wanted) {
  // A round that fails takes its operation with it.
  GroupOperation checks = checks_ ? *std::exchange(checks_, std::nullopt) : operation("check of");
  checks.set_topic(formatted("check at {} of {}", position.to_string(), directory_->quoted()));
  bool any_signal = false;
  const auto decide = [&] {
    const bool is_time = options_.every_seconds && since_save_.seconds() >= *options_.every_seconds;
    return Value::list({wanted || is_time, any_signal});
  };
  const auto verdict = checks.exchange<Value, Value>(
      Round::kRecurring,
      {.offer = [&] { return Value(signals_ && signals_->fired()); },
       .take = [&](int, const Value& signalled) { any_signal |= signalled.as_bool(); },
       .decide = decide});
  checks_ = std::move(checks);
  if (verdict.as_list()[1].as_bool()) stopping_ = true;
  return verdict.as_list()[0].as_bool() || stopping_;
}

void ManagerCore::prepare(const std::function<LiveState()>& describe, bool is_complete) {
  if (is_prepared_ || closed_ || !directory_ || options_.read_only || !options_.background) return;
  is_prepared_ = is_complete;
  try {
    prepare_snapshot_memory(describe(), options_.save);
  } catch (const CheckpointError& error) {
    log_info(formatted("the first save will have to pin its memory: {}", error.message()));
  }
}

StepRecord ManagerCore::take_due(const Metrics& metrics) {
  if (!due_ || !directory_) throw InvalidArgumentError("no save is due");
  const Position position = *std::exchange(due_, std::nullopt);
  StepRecord record{.step = position.step, .metrics = metrics, .recovery = position.recovery};
  if (!position.recovery) record.metrics.merge(std::exchange(reported_, {}));
  if (restored_) record.resumed_from = restored_->step;
  if (!position.recovery) loops_.note_step(position.step);
  loops_.write_to(record);
  if (!position.recovery) warn_if_unranked(record);
  return record;
}

void ManagerCore::save(std::function<LiveState()> describe, const Metrics& metrics,
                       const SaveOptions& extras) {
  check_writable();
  StepRecord record = attempted_.emplace(take_due(metrics));
  const Position position{record.step, record.recovery};
  SaveRequest request =
      request_for(std::move(record), std::move(describe), extras, /*prunes=*/true);
  resumed_ = is_prepared_ = true;
  if (options_.background && !stopping_) {
    set_in_flight(save_in_background(std::move(request)));
    in_flight_->adopt();
    flying_ = position;
  } else {
    save_now(std::move(request));
    committed_ = position;
    if (nodes_ && stopping_) nodes_->persist_newest(options_.save.timeout);
    if (!nodes_) wait_for_pruning_if_blocking();
  }
  since_save_ = {};
  attempted_.reset();
}

void ManagerCore::save_what_can_be_stored(std::function<LiveState()> describe,
                                          const Metrics& metrics, const SaveOptions& extras) {
  check_writable();
  // A lone rank's adapter refuses before it calls save().
  StepRecord record = attempted_ && !due_ ? *attempted_ : take_due(metrics);
  attempted_.reset();
  for (const auto& [name, value] : metrics) record.metrics[name] = value;
  const auto describe_marked = [describe = std::move(describe)] {
    LiveState state = describe();
    for (Node& node : state.graph.nodes) {
      if (node.tensor != kNoId && state.graph.tensors[node.tensor].traits.unallocated)
        node = {.type_name = std::string(kRefusedType)};
    }
    return state;
  };
  save_now(request_for(std::move(record), describe_marked, extras, /*prunes=*/false));
}

SaveRequest ManagerCore::request_for(StepRecord record, std::function<LiveState()> describe,
                                     const SaveOptions& extras, bool prunes) {
  const Position position{record.step, record.recovery};
  SaveRequest request{.path = (directory_.value() / position.directory_name()).path(),
                      .describe = std::move(describe),
                      .options = options_.save,
                      .checks_exclusions = !has_checked_state_};
  if (!extras.metadata.is_none()) request.options.metadata = extras.metadata;
  for (const auto& [name, asset] : extras.assets) request.options.assets[name] = asset;
  if (nodes_) {
    request.target = nodes_->target_for(std::move(record));
    return request;
  }
  request.describe = [pruner = pruner_, position, describe = std::move(request.describe)] {
    pruner->wait_if_near(position);
    return describe();
  };
  request.recorder = std::make_shared<StepCommit>(guard_, pruner_, std::move(record), committed_,
                                                  !stopping_, prunes);
  request.reuse = options_.reuse;
  if (committed_) request.previous = directory_.value() / committed_->directory_name();
  return request;
}

// Steps without any metric may be meant, between evaluations, so they are mentioned once.
void ManagerCore::warn_if_unranked(const StepRecord& record) {
  if (options_.metric.empty() || record.metrics.contains(options_.metric)) return;
  if (!record.metrics.empty()) {
    log_warning(formatted("step {} has metrics, but not {}, so it cannot be kept as the best",
                          record.step, quote(options_.metric)));
  } else if (options_.keep_best && !std::exchange(warned_of_unranked_step_, true)) {
    log_warning(
        formatted("step {} has no metrics, so it cannot be kept as the best. Those of a save that "
                  "is not due are dropped: pass force=True with them",
                  record.step));
  }
}

void ManagerCore::report(const Metrics& metrics) {
  for (const auto& [name, value] : metrics) reported_[name] = value;
}

// After the outermost loop, waits for its last save.
std::optional<int64_t> ManagerCore::next_round(std::optional<int64_t> count) {
  const std::optional<int64_t> round = loops_.next_round();
  if (round && !stopping_ && (!count || *round < *count)) return round;
  if (loops_.is_outermost()) wait();
  return std::nullopt;
}

bool ManagerCore::finish_round(bool is_last) {
  // The body was told to stop, so it may have left the round unfinished.
  if (stopping_ || !loops_.finish_round()) return false;
  if (step_is_due(loops_.last_step(), is_last && loops_.is_outermost())) return true;
  if (directory_ && options_.keep_best && reported_.contains(options_.metric) &&
      !std::exchange(warned_of_unranked_step_, true)) {
    log_warning(
        formatted("step {} has a metric, but is not due, so it cannot be kept as the best. "
                  "Pass every_steps=1 to save every epoch",
                  loops_.last_step()));
  }
  reported_.clear();
  return false;
}

// What belonged to a round that was left unfinished must not pass to the next loop.
void ManagerCore::leave_loop() {
  loops_.leave();
  reported_.clear();
  in_restored_epoch_ = false;
}

void ManagerCore::collect_save() {
  if (!in_flight_) return;
  const std::shared_ptr<BackgroundSave> save = in_flight_;
  save->join();
  const std::optional<Position> position = std::exchange(flying_, std::nullopt);
  set_in_flight(nullptr);
  save->wait();
  committed_ = position;
}

void ManagerCore::wait() {
  settle();
  collect_save();
  if (nodes_) nodes_->wait();
}

// After a save that has failed, as on a full node, the step before it is all the more worth having.
void ManagerCore::persist_at_close(bool is_unwinding) {
  const double timeout = options_.save.timeout;
  std::optional<Failure> earlier = Failure::of([&] { wait(); });
  try {
    if (earlier && earlier->ends_collective_work()) std::exchange(earlier, std::nullopt)->raise();
    nodes_->close(is_unwinding ? std::min(timeout, kUnwindingPatience) : timeout);
  } catch (const GroupError& error) {
    if (!is_unwinding) throw;
    const std::string_view cause = error.message();
    log_warning(formatted("the newest step stays on the nodes alone: {}",
                          cause.substr(0, cause.find(kEveryRankMustCall))));
  }
  if (earlier) earlier->raise();
}

void ManagerCore::close(bool is_unwinding) {
  const bool was_closed = std::exchange(closed_, true);
  // The signals stay caught until the last save is safe.
  const std::unique_ptr<SignalWatch> watch = std::move(signals_);
  if (checks_) std::exchange(checks_, std::nullopt)->finish();
  if (nodes_ && !was_closed) persist_at_close(is_unwinding);
  wait();
  if (watch && watch->fired() && !stopping_)
    log_warning("a signal to stop came after the manager's last save, and was not acted on");
}

}  // namespace torchcairn
