#include "training/manager_core.h"

#include "base/language.h"
#include "base/log.h"
#include "base/text.h"
#include "format/assets.h"
#include "graph/marks.h"
#include "live/state_check.h"
#include "save/snapshot_memory.h"
#include "training/settings.h"

namespace torchcairn {
namespace {

std::optional<Location> directory_for(std::optional<std::string> directory,
                                      ManagerOptions& options) {
  if (!directory) directory = settings_from_environment(options);
  check_manager_options(options);
  return directory ? std::optional(Location::resolve(*directory)) : std::nullopt;
}

// Seconds to wait for the other ranks. A step on the nodes is worth more of them than one that
// would have to be saved first.
double patience_for(ManagerCore::Closing closing, bool has_to_persist, double timeout) {
  using enum ManagerCore::Closing;
  if (closing == kUnwinding) return std::min(timeout, has_to_persist ? 10.0 : 1.0);
  if (closing == kAtExit) return std::min(timeout, 15.0);
  return has_to_persist ? timeout : std::min(timeout, 60.0);
}

std::string advice_to_keep(const Loops& loops) {
  return loops.in_use()
             ? "To keep such an epoch, close the manager before the state changes"
             : formatted("To keep such a step, pass {} to its save", flag_text("force", true));
}

}  // namespace

// The schedule comes before the run, whose opening may take long.
ManagerCore::ManagerCore(std::optional<std::string> directory, ManagerOptions options,
                         const Describe& describe, Naming naming)
    : options_(std::move(options)),
      directory_(directory_for(std::move(directory), options_)),
      schedule_(options_, directory_ ? directory_->quoted() : "") {
  if (!directory_) return;
  has_checked_state_ = describe && !options_.read_only;
  const auto describe_and_watch = [&] {
    LiveState state = describe();
    watch_.watch(state, options_.save.exclude);
    return state;
  };
  if (has_checked_state_) check_state(describe_and_watch, options_.save);
  run_ = std::make_unique<Run>(*directory_, options_, std::move(naming));
  // A step that is persisted without the one before it is whole anyway.
  if (options_.deltas && options_.persist_every.value_or(1) == 1)
    baseline_ = std::make_shared<Baseline>();
  if (const std::optional<Step>& start = run_->start()) committed_ = start->position;
  if (has_checked_state_ && !committed_ && is_first_rank())
    Failure::of([&] { awaits_finite_step_ = !watch_.sees_nan(); });
}

ManagerCore::~ManagerCore() {
  if (in_flight_) in_flight_->disown();
  if (!has_unsaved_step() || !unsaved_ || !is_first_rank()) return;
  log_warning(formatted("step {} was not saved, since its manager was dropped without close()",
                        unsaved_->record().step));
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
  if (run_) run_->front().join();
}

History ManagerCore::history() const {
  settle();
  return run_ ? run_->history() : History();
}

ManagerCore::Best ManagerCore::best() const {
  const History found = history();
  const Ranking ranking = found.ranking(options_.metric, options_.mode);
  const Step* best = found.best(ranking);
  return best == nullptr ? Best() : Best{best->position.step, best->metric(ranking.metric)};
}

std::optional<int64_t> ManagerCore::last_finite_step() const {
  const History found = history();
  const Step* step = torchcairn::last_finite_step(found.entries());
  return step == nullptr ? std::nullopt : std::optional(step->position.step);
}

std::string ManagerCore::path(int64_t step) const {
  settle();
  if (!run_) throw NotFoundError(formatted("the run has no step {}. It has none", step));
  return run_->path(step);
}

RestoreOptions ManagerCore::restore_options(RestoreOptions options) const {
  options.group = options_.save.group;
  options.timeout = options_.save.timeout;
  options.io = options_.save.io;
  std::ranges::copy(options_.save.exclude, std::back_inserter(options.exclude));
  return options;
}

std::optional<Restored> ManagerCore::restore(std::optional<int64_t> step,
                                             const std::function<const LiveState&()>& describe,
                                             RestoreRequest request) {
  wait();
  costs_.cancel_stall();
  has_resumed_ = true;
  if (!run_) return std::nullopt;
  if (baseline_) baseline_->set_saved_as("");
  request.options = restore_options(std::move(request.options));
  request.checked_exclusions = options_.save.exclude;
  std::optional<Restored> restored = run_->restore(step, describe, request);
  last_tried_.reset();
  const std::optional<Step>& start = run_->start();
  if (!restored || !start) {
    committed_.reset();
    return std::nullopt;
  }
  if (unsaved_ && step && is_first_rank()) {
    log_warning(formatted("step {} was not saved, and this restore has replaced its state. {}",
                          unsaved_->record().step, advice_to_keep(loops_)));
  }
  unsaved_.reset();
  awaits_finite_step_ = false;
  if (!options_.read_only) watch_.watch(describe(), options_.save.exclude);
  const StepRecord record = restored->source->summary().record.value_or(StepRecord());
  may_be_misnamed_ &= !record.metrics.contains(options_.metric);
  if (committed_ > start->position) rolled_back_from_ = committed_;
  committed_ = restored_ = start->position;
  has_committed_ = in_restored_epoch_ = true;
  schedule_.note_restore(start->position.step, record.metrics.contains(options_.metric));
  loops_.resume(record, start->position.step);
  return restored;
}

void ManagerCore::finish_restore() {
  if (!options_.read_only) Failure::of([&] { watch_.mark(); });
}

std::optional<ShownFiles> ManagerCore::choose(std::optional<int64_t> step,
                                              std::optional<int64_t> before,
                                              const FileRequest& request) {
  wait();
  std::optional<ShownFiles> shown = run_->choose(step, before, request);
  const std::optional<Step>& start = run_->start();
  committed_ = restored_ = start ? std::optional(start->position) : std::nullopt;
  has_resumed_ = has_committed_ = true;
  if (start && start->is_on_nodes) run_->claim_start();
  return shown;
}

std::optional<Recovery> ManagerCore::recovery() const {
  return restored_ && in_restored_epoch_ ? restored_->recovery : std::nullopt;
}

void ManagerCore::check_writable() const {
  if (closed_) throw InvalidArgumentError("the manager is closed");
  if (options_.read_only)
    throw InvalidArgumentError("the manager was opened with " + flag_text("read_only", true));
}

ManagerCore::Need ManagerCore::need_of(int64_t step, bool has_metric) const {
  const bool is_repeated = furthest() >= Position{step};
  const bool is_evaluation =
      (has_metric || has_new_report_) && schedule_.takes_metric_for_evaluation(step);
  if (is_repeated || is_evaluation) return is_first_rank() ? Need::kMetrics : Need::kCall;
  const bool is_idle = !schedule_.needs_agreement() &&
                       !schedule_.is_step_due(step, furthest().value_or(Position()).step);
  return is_idle ? Need::kNothing : Need::kCall;
}

bool ManagerCore::step_is_due(int64_t step, bool force, const Metrics& metrics, bool has_extras) {
  if (step < 0) throw InvalidArgumentError(formatted("a step cannot be negative, but is {}", step));
  if (loops_.any_open() && step != loops_.last_step()) {
    throw InvalidArgumentError(
        "epochs() numbers and saves the steps itself. Inside it, use report() and save_recovery()");
  }
  if (is_librarys()) return is_due({step}, {.is_wanted = force});
  in_restored_epoch_ = false;
  if (unsaved_ && unsaved_->record().step == step && loops_.in_use() && !loops_.any_open()) {
    loops_.count_round(unsaved_->record());  // It was reported before a break.
    reported_.merge(Metrics(unsaved_->record().metrics));
  }
  Metrics all = metrics;
  if (std::exchange(has_new_report_, false)) all.merge(Metrics(reported_));
  const bool is_evaluation = loops_.any_open() || schedule_.takes_metric_for_evaluation(step);
  schedule_.note_call(step, all.contains(options_.metric));
  const bool wanted = force || schedule_.is_step_due(step, furthest().value_or(Position()).step) ||
                      (is_evaluation && run_ && run_->leaders().admits(all));
  if (is_due({step}, {wanted, force, has_extras, metrics})) return true;
  if (furthest() < Position{step}) rolled_back_from_.reset();
  if (run_ && furthest() < Position{step}) {
    unsaved_ = UnsavedStep::note(record_of({step}, loops_), watch_);
    missed_assets_.note_postponed({step});
  }
  return false;
}

bool ManagerCore::recovery_is_due(Recovery point, bool force) {
  if (point.epoch < 0 || point.batch < 0)
    throw InvalidArgumentError("an epoch or batch cannot be negative");
  return is_due({loops_.in_use() ? loops_.last_step() : point.epoch - 1, point},
                {.is_wanted = force});
}

bool ManagerCore::is_due(const Position& position, Call call) {
  check_writable();
  due_.reset();
  attempted_.reset();
  due_extras_.reset();
  missed_assets_.begin_save();
  is_forced_ = call.is_forced && !loops_.any_open();
  if (furthest() < position) unsaved_.reset();  // Late metrics for a saved step leave it alone.
  if (!is_librarys()) costs_.cancel_stall();    // Of a save that has failed.
  if (!run_) return false;
  Tier& tier = run_->tier_for_saving();
  // Ranks hear of a failure at different moments, so they raise it only where all of them wait.
  const bool may_raise_now = !options_.save.group && !schedule_.has_signal();
  if (in_flight_ && (position_in_flight_ >= position || (may_raise_now && in_flight_->wait_for(0))))
    collect_save();
  if (committed_ > position || (committed_ == position && !has_committed_ && !is_librarys())) {
    throw InvalidArgumentError(formatted(
        "cannot save {}, because {} is at {} already. Call restore() to continue the run, "
        "restore(step) to roll it back, or open it with {}",
        position.to_string(), run_->directory().quoted(), committed_.value_or(position).to_string(),
        flag_text("overwrite", true)));
  }
  const bool wanted = schedule_.is_due(position, call.is_wanted, costs_, [&] {
    const int rank = options_.save.group ? options_.save.group->rank() : 0;
    return has_saves_under_way(rank) || is_snapshot_memory_being_touched() ||
           tier.is_busy(position);
  });
  wanted ? costs_.begin_stall() : costs_.cancel_stall();
  // A library may save a step again, as after an evaluation.
  const bool is_repeated = committed_ == position && !(is_librarys() && wanted);
  if (is_repeated) return repeat_step(position, std::move(call));
  if (!wanted) return false;
  try {
    collect_save();
    if (!schedule_.is_stopping()) tier.make_room(position);
  } catch (const CheckpointError& error) {
    // The answer to a signal is the job's last chance to save, and makes up for the lost step.
    if (!schedule_.is_stopping() || error.kind() == ErrorKind::kCancelled) throw;
    log_warning(formatted("an earlier background save failed: {}", error.message()));
  }
  due_ = {.record = record_of(position, loops_), .is_urgent = schedule_.is_stopping()};
  return true;
}

bool ManagerCore::repeat_step(const Position& position, Call call) {
  costs_.cancel_stall();
  Metrics& metrics = call.metrics;
  Tier& tier = run_->front();
  if (position == restored_ && run_->start() && run_->start()->is_on_nodes) run_->claim_start();
  if (!position.recovery && !loops_.any_open() && !is_librarys()) {
    metrics.merge(std::exchange(reported_, {}));
    const auto offer = [&] { return Value(call.has_extras); };
    const auto take = [&](int, const Value& has_extras) {
      call.has_extras |= has_extras.as_bool();
    };
    const auto decide = [&] {
      if (call.is_forced && !call.has_extras && metrics.empty())
        refuse_changed_weight(position, watch_.rewritten_key());
      return Value::list({!metrics.empty(), call.is_forced && call.has_extras});
    };
    GroupOperation asking(options_.save.group, "repeated save of " + position.to_string(),
                          options_.save.timeout);
    note_metrics(position.step, metrics);
    const auto to_add = asking.exchange<Value, Value>(
        Round::kLast, {.offer = offer, .take = take, .decide = decide});
    if (to_add.as_list().at(0).as_bool()) {
      tier.add_metrics({.record = {.step = position.step, .metrics = metrics},
                        .is_best = run_->leaders().add(position.step, metrics)});
    }
    if (to_add.as_list().at(1).as_bool()) due_extras_ = position;
  }
  if (schedule_.is_stopping()) tier.persist_newest();
  return due_extras_.has_value();
}

void ManagerCore::add_extras(const Describe& describe, const SaveOptions& extras) {
  const Position position = std::exchange(due_extras_, std::nullopt).value_or(Position());
  run_->add_extras(position, extras, [&] {
    const LiveState state = describe();
    if (is_first_rank()) refuse_changed_weight(position, watch_.rewritten_key(state));
  });
}

StepRecord ManagerCore::record_of(const Position& position, const Loops& loops) const {
  StepRecord record{.step = position.step, .recovery = position.recovery};
  if (!position.recovery) record.metrics = reported_;
  if (last_tried_ && Position{last_tried_->step} == position)
    record.metrics.merge(Metrics(last_tried_->metrics));
  if (restored_) record.resumed_from = restored_->step;
  loops.write_to(record);
  return record;
}

void ManagerCore::prepare(const Describe& describe, bool is_complete) {
  if (is_prepared_ || closed_ || !run_ || options_.read_only || !options_.background) return;
  is_prepared_ = is_complete;
  try {
    prepare_snapshot_memory(describe(), options_.save, options_.overhead && !baseline_);
  } catch (const CheckpointError& error) {
    log_info(formatted("the first save will have to pin its memory: {}", error.message()));
  }
}

StepPlan ManagerCore::take_due(const Metrics& metrics) {
  if (!due_ || !run_) throw InvalidArgumentError("no save is due");
  StepPlan plan = *std::exchange(due_, std::nullopt);
  for (const auto& [name, value] : metrics) plan.record.metrics[name] = value;
  if (plan.record.recovery) return plan;
  reported_.clear();
  if (!is_librarys()) last_tried_ = plan.record;
  loops_.note_step(plan.record.step);
  warn_if_misnamed();
  note_metrics(plan.record.step, plan.record.metrics);
  return plan;
}

void ManagerCore::save(Describe describe, const Metrics& metrics, const SaveOptions& extras,
                       const StepPlan& wishes) {
  check_writable();
  if (only_extras_are_due()) return add_extras(describe, extras);
  StepPlan plan = attempted_.emplace(take_due(metrics));
  const Position position = plan.position();
  plan.is_best = wishes.is_best || run_->leaders().admits(plan.record.metrics) ||
                 (committed_ == position && run_->leaders().has(position.step));
  plan.record.name = wishes.record.name;
  plan.record.is_file = wishes.record.is_file;
  plan.housekeeping = wishes.housekeeping;
  if (std::exchange(awaits_finite_step_, false))
    Failure::of([&] { awaits_finite_step_ = watch_.sees_nan(); });
  plan.record.diverged_before_first_step = awaits_finite_step_;
  const auto describe_and_watch = [this, &plan, describe = std::move(describe)] {
    LiveState state = describe();
    if (std::exchange(rolled_back_from_, std::nullopt) == plan.position() && is_first_rank())
      check_has_trained(plan.record, is_forced_, restored_.value_or(plan.position()),
                        options_.metric, watch_);
    watch_.watch(state, options_.save.exclude);
    if (!is_librarys() && is_first_rank()) Failure::of([&] { watch_.mark(); });
    return state;
  };
  SaveRequest request = request_for(plan, describe_and_watch, extras);
  const std::shared_ptr<SaveMeter> meter = request.meter;
  has_resumed_ = is_prepared_ = true;
  if (options_.background && !plan.is_urgent && !is_closing_) {
    set_in_flight(save_in_background(std::move(request)));
    in_flight_->adopt();
    position_in_flight_ = position;
  } else {
    save_now(std::move(request));
    committed_ = position;
    has_committed_ = true;
  }
  if (plan.is_best) run_->leaders().add(position.step, plan.record.metrics);
  schedule_.restart_clock();
  costs_.add(position, meter);
  attempted_.reset();
  if (plan.is_urgent) run_->front().persist_newest();
  settle_missed_assets(position);
  // A lone rank that wants nothing done in the background keeps nobody waiting.
  const bool is_alone = !options_.save.group || options_.save.group->size() == 1;
  if (!options_.background && is_alone && !options_.node_directory) run_->front().join();
}

void ManagerCore::save_what_can_be_stored(Describe describe, const Metrics& metrics,
                                          const SaveOptions& extras) {
  check_writable();
  // A lone rank's adapter refuses before it calls save().
  StepPlan plan = attempted_ && !due_ ? *attempted_ : take_due(metrics);
  attempted_.reset();
  plan.prunes = false;
  for (const auto& [name, value] : metrics) plan.record.metrics[name] = value;
  const Position position = plan.position();
  const auto describe_marked = [describe = std::move(describe)] {
    LiveState state = describe();
    for (Vertex& vertex : state.graph.vertices) {
      if (vertex.tensor != kNoId && state.graph.tensors[vertex.tensor].traits.unallocated)
        vertex = {.type_name = std::string(kRefusedType)};
    }
    return state;
  };
  save_now(request_for(std::move(plan), describe_marked, extras));
  settle_missed_assets(position);
  if (!position.recovery) missed_assets_.note_postponed(position);
}

void ManagerCore::settle_missed_assets(const Position& position) {
  if (!missed_assets_.is_postponed(position)) return;
  std::optional<std::string> message = missed_assets_.agree(position.step, options_.save);
  if (!message) return;
  collect_save();
  missed_assets_.confirm(*std::move(message));
}

SaveRequest ManagerCore::request_for(StepPlan plan, Describe describe, const SaveOptions& extras) {
  const Location& directory = run_->directory();
  // A later recovery point may take this one's name, so no step can rest on it.
  const bool is_step = !plan.record.recovery;
  const bool is_postponed = missed_assets_.is_postponed(plan.position());
  SaveRequest request{
      .path = (directory / run_->naming().name_of(plan.position())).path(),
      .describe = std::move(describe),
      .options = options_.save,
      .checks_exclusions = !has_checked_state_,
      .reuse = options_.node_directory ? options_.reuse : shares_files(directory, options_),
      .target = run_->front().target_for(std::move(plan)),
      .baseline = is_step ? baseline_ : nullptr};
  if (!extras.metadata.is_none()) request.options.metadata = extras.metadata;
  for (const auto& [name, asset] : extras.assets) lay_over(request.options.assets, name, asset);
  if (is_postponed) request.on_missed_asset = std::bind_front(&MissedAssets::add, &missed_assets_);
  if (committed_) request.previous = run_->previous(*committed_);
  return request;
}

// Steps without any metric may be meant, between evaluations.
void ManagerCore::note_metrics(int64_t step, const Metrics& metrics) {
  may_be_misnamed_ &=
      !is_librarys() && !options_.metric.empty() && !metrics.contains(options_.metric);
  if (!metrics.empty()) misnamed_step_ = step;
}

// The warning waits for the next save, since the metric may come in a second call.
void ManagerCore::warn_if_misnamed() {
  if (!misnamed_step_ || !std::exchange(may_be_misnamed_, false) || !is_first_rank()) return;
  log_warning(
      formatted("step {} has metrics, but not {}, so it cannot be kept as the best{}",
                *misnamed_step_, quote(options_.metric),
                options_.keep_best ? ". Nothing is pruned until some step has that metric" : ""));
}

// The program may now leave the loop by break, and then means to keep the round.
void ManagerCore::report(const Metrics& metrics) {
  for (const auto& [name, value] : metrics) reported_[name] = value;
  has_new_report_ = true;
  Loops finished = loops_;
  if (run_ && !options_.read_only && !closed_ && !schedule_.is_stopping() &&
      finished.finish_round())
    unsaved_ = UnsavedStep::note(record_of({finished.last_step()}, finished), watch_);
}

// After the outermost loop, waits for its last save.
std::optional<int64_t> ManagerCore::next_round(std::optional<int64_t> count) {
  const std::optional<int64_t> round = loops_.next_round();
  if (round && !schedule_.is_stopping() && (!count || *round < *count)) return round;
  if (!loops_.is_outermost()) return std::nullopt;
  // The life that finished the loop may have ended before it could persist the last step.
  if (run_ && committed_ == restored_ && !options_.read_only) run_->claim_start();
  wait();
  return std::nullopt;
}

bool ManagerCore::finish_round(bool is_last) {
  // The body was told to stop, so it may have left the round unfinished.
  if (schedule_.is_stopping() || !loops_.finish_round()) return false;
  if (step_is_due(loops_.last_step(), is_last && loops_.is_outermost(), reported_)) return true;
  reported_.clear();
  return false;
}

// What belonged to a round that was left unfinished must not pass to the next loop.
void ManagerCore::leave_loop() {
  loops_.leave();
  reported_.clear();
  in_restored_epoch_ = false;
}

void ManagerCore::hand_on_signals(const std::vector<int>& skipped) const {
  if (!schedule_.is_stopping()) return;
  std::vector<int> signals = signals_to_save_on(options_);
  std::erase_if(signals, [&](int it) { return std::ranges::count(skipped, it) > 0; });
  run_displaced_handlers(signals);
}

void ManagerCore::collect_save() {
  if (!in_flight_) return;
  const std::shared_ptr<BackgroundSave> save = in_flight_;
  save->join();
  const Position position = std::exchange(position_in_flight_, std::nullopt).value_or(Position());
  set_in_flight(nullptr);
  if (const std::optional<Failure> failure = Failure::of([&] { save->wait(); })) {
    if (!position.recovery) run_->leaders().remove(position.step);
    failure->raise();
  }
  committed_ = position;
  has_committed_ = true;
}

void ManagerCore::wait() {
  settle();
  collect_save();
  if (run_) run_->front().wait();
}

bool ManagerCore::has_unsaved_step() const { return unsaved_ && unsaved_->is_of_this_process(); }

void ManagerCore::check_unsaved_step(const Describe& describe) {
  if (unsaved_) unsaved_->check(describe, watch_);
}

bool ManagerCore::unsaved_best_is_due() {
  if (!run_ || options_.read_only || closed_ || !options_.keep_best || !loops_.in_use() ||
      loops_.any_open())
    return false;
  wait();
  const bool is_wanted = has_unsaved_step() && unsaved_ &&
                         (!is_first_rank() || run_->leaders().admits(unsaved_->record().metrics));
  GroupOperation meeting(options_.save.group, "restore from " + run_->directory().quoted(),
                         options_.save.timeout);
  if (UnsavedStep::first_obstacle(meeting, is_wanted ? unsaved_->obstacle() : "") || !unsaved_)
    return false;
  due_ = {.record = std::exchange(unsaved_, std::nullopt)->record(), .prunes = false};
  costs_.begin_stall();
  if (is_first_rank()) {
    log_warning(
        formatted("saving step {} before the restore, since it is among the best. best_step() "
                  "has not known of it so far",
                  due_->record.step));
  }
  return true;
}

// Returns why the unsaved step cannot be saved, if some rank has a reason.
UnsavedStep::Obstacle ManagerCore::meet_to_close(Closing closing,
                                                 const UnsavedStep::Obstacle& own) {
  const bool has_to_persist = run_->front().is_ahead();
  GroupOperation meeting(options_.save.group, "closing of " + run_->directory().quoted(),
                         patience_for(closing, has_to_persist, options_.save.timeout));
  UnsavedStep::Obstacle first;
  try {
    first = UnsavedStep::first_obstacle(meeting, own);
  } catch (const GroupError& error) {
    std::string cause(error.cause());
    if (has_to_persist && closing == Closing::kClean) {
      closing_failure_ = {error.kind(), std::string(error.message())};
    } else if (has_to_persist) {
      log_warning("the newest step stays on the nodes alone: " + cause);
    }
    return cause;
  }
  has_met_ = true;
  return first;
}

// After a save that has failed, as on a full node, the steps around it are all the more worth
// having.
bool ManagerCore::last_step_is_due(Closing closing) {
  if (!run_ || std::exchange(is_closing_, true)) return false;
  schedule_.finish_rounds();
  if (!has_unsaved_step()) unsaved_.reset();
  std::optional<UnsavedStep> last = std::exchange(unsaved_, std::nullopt);
  closing_failure_ = Failure::of([&] { wait(); });
  if (closing_failure_ && closing_failure_->ends_collective_work()) {
    if (closing == Closing::kClean || closing_failure_->kind != ErrorKind::kGroup) return false;
    log_warning("the last save has failed: " +
                std::exchange(closing_failure_, std::nullopt)->message());
    return false;
  }
  if (!last && !run_->front().is_ahead()) {
    has_met_ = true;
    return false;
  }
  UnsavedStep::Obstacle obstacle = last ? last->obstacle() : "a rank has no such step";
  if (closing == Closing::kUnwinding) obstacle = "a rank has ended with an error";
  obstacle = meet_to_close(closing, obstacle);
  if (last && obstacle && closing != Closing::kUnwinding && (is_first_rank() || !has_met_)) {
    log_warning(formatted("step {} was not due, and closing cannot save it: {}. {}",
                          last->record().step, *obstacle, advice_to_keep(loops_)));
  }
  if (!last || obstacle) return false;
  due_ = {.record = last->record(), .prunes = false};
  for (const auto& [name, value] : std::exchange(reported_, {})) due_->record.metrics[name] = value;
  costs_.begin_stall();
  return true;
}

void ManagerCore::close(Closing closing) {
  last_step_is_due(closing);
  closed_ = true;
  warn_if_misnamed();
  const bool has_met = std::exchange(has_met_, false);
  const std::optional<Failure> failure = Failure::of([&] {
    if (has_met) run_->front().persist_newest();
    wait();
    if (has_met) run_->front().mark_closed();
  });
  baseline_.reset();
  schedule_.release_signals();  // Signals stay caught until the last save is safe.
  if (const auto earlier = std::exchange(closing_failure_, std::nullopt); earlier && !failure)
    earlier->raise();
  if (failure) failure->raise();
}

}  // namespace torchcairn
