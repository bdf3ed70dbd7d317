// ManagerCore's way into a run: opening it, and choosing the checkpoint to continue from.
#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/native_source.h"
#include "format/names.h"
#include "manager/leftovers.h"
#include "manager/manager_core.h"
#include "manager/node_tier.h"
#include "manager/other_names.h"
#include "manager/series.h"
#include "manager/step_index.h"

namespace torchcairn {
namespace {

std::string point_text(const ResumePoint& point) {
  return point.position.to_string() + (point.is_on_nodes() ? " on the nodes" : "");
}

// A step that the user has named is restored even if it no longer counts.
std::vector<ResumePoint> points_at(int64_t step, std::vector<ResumePoint> order) {
  std::erase_if(order, [&](const ResumePoint& it) { return it.position != Position{step}; });
  return order.empty() ? std::vector<ResumePoint>{{{step}}} : order;
}

void warn_of_lost_steps(const ResumePoint& furthest, const std::optional<Position>& restored) {
  if (!furthest.is_on_nodes() || restored == furthest.position) return;
  const int64_t lost = furthest.position.step - restored.value_or(Position()).step;
  log_warning(formatted("too much of {} is gone from the nodes, so the run {}. {} {} lost",
                        furthest.position.to_string(),
                        restored ? "resumes from " + restored->to_string() : "starts afresh", lost,
                        lost == 1 ? "step was" : "steps were"));
}

struct Attempts {
  ResumePoint last;
  std::optional<Restored> restored;
  std::optional<CorruptionError> damage;  // The last that was met.
};

// Stops at the first that is whole and sound.
Attempts try_in_turn(const std::vector<ResumePoint>& candidates,
                     const std::function<std::optional<Restored>(const ResumePoint&)>& restore) {
  Attempts attempts;
  for (const ResumePoint& point : candidates) {
    const Stopwatch stopwatch;
    attempts.last = point;
    try {
      attempts.restored = restore(point);
    } catch (const CorruptionError& error) {
      attempts.damage = error;
      if (&point == &candidates.back()) break;
      log_warning(formatted("falling back from {} to {} after {}: {}", point_text(point),
                            point_text(*(&point + 1)), seconds_text(stopwatch.seconds()),
                            error.message()));
    }
    if (!attempts.restored) continue;
    const Source& source = *attempts.restored->source;
    log_info(formatted("resumed from {}: {} in {}", source.path(),
                       size_text(source.summary().tensor_bytes),
                       seconds_text(stopwatch.seconds())));
    break;
  }
  return attempts;
}

}  // namespace

void ManagerCore::open() {
  const Value latest =
      operation("opening of").from_first(Round::kLast, [&] { return open_directory(); });
  if (!latest.is_none()) committed_ = ResumePoint::of_value(latest).position;
  if (!options_.node_directory) return;

  nodes_ = std::make_shared<NodeTier>(directory_.value(), options_, guard_, pruner_);
  History found;
  const std::vector<ResumePoint> order = agree_on_order(std::nullopt, found);
  // As above, a damaged manifest is nothing to continue.
  const auto furthest = std::ranges::find_if(
      order, [&](const ResumePoint& it) { return it.is_on_nodes() || it.position <= committed_; });
  const auto point = furthest == order.end() ? std::nullopt : std::optional(*furthest);
  nodes_->continue_from(point, found, order, std::nullopt);
  committed_ = point ? std::optional(point->position) : std::nullopt;
}

Value ManagerCore::open_directory() {
  const Location& directory = directory_.value();
  if (options_.read_only) return {};
  // An earlier manager of this process may still be writing here.
  finish_background_saves();
  make_directories(directory);
  if ((directory / kManifestName).stat()) {
    throw AlreadyExistsError(directory.quoted() +
                             " is a single checkpoint. Give the manager a directory of its own");
  }
  History found = look(directory);
  if (options_.overwrite) remove_branch_record(directory);
  const std::optional<BranchRecord> branch = read_branch_record(directory);
  if ((branch || !found.entries().empty()) && !options_.overwrite &&
      !options_.resume.value_or(true)) {
    throw AlreadyExistsError(
        directory.quoted() +
        " holds a run. Pass resume=True to continue it, or overwrite=True to delete it");
  }
  for (const HistoryEntry& entry : found.entries()) {
    if (options_.overwrite)
      remove_checkpoint(directory / entry.position.directory_name(), /*everything=*/false);
  }
  remove_leftovers(directory, found);
  if (options_.overwrite) {
    remove_index(directory);
    return {};
  }
  warn_if_not_fresh(found);
  if (branch && !options_.node_directory) guard_->abandon_nodes_on_commit();
  if (branch && !options_.node_directory && Branch(directory).may_be_ahead_of(found)) {
    log_warning(
        formatted("{} may have newer steps on its nodes. To resume from those, pass its "
                  "node_directory. The next save abandons them",
                  directory.quoted()));
  }
  const Value latest =
      found.latest() == nullptr ? Value() : ResumePoint{found.latest()->position}.to_value();
  guard_->accept(std::move(found));
  return latest;
}

void ManagerCore::warn_if_not_fresh(const History& history) {
  if (history.entries().empty() && !options_.overwrite && !warned_of_other_checkpoints_)
    warned_of_other_checkpoints_ = warn_of_other_checkpoints(*directory_);
}

void ManagerCore::check_has_step(int64_t step, const std::vector<ResumePoint>& order) const {
  if (points_at(step, order)[0].is_on_nodes()) return;
  try {
    path(step);
  } catch (const NotFoundError& error) {
    const auto on_nodes = std::ranges::find_if(order, &ResumePoint::is_on_nodes);
    if (on_nodes == order.end() || on_nodes->position.recovery) throw;
    throw NotFoundError(
        formatted("{}, and {} on the nodes", error.message(), on_nodes->position.step));
  }
}

// Only rank 0 gets the history.
std::vector<ResumePoint> ManagerCore::agree_on_order(std::optional<int64_t> step, History& found) {
  std::set<std::string> on_nodes;
  const auto take = [&](int, const Value& names) {
    for (const Value& name : names.as_list()) on_nodes.insert(name.as_string());
  };
  const auto choose = [&] {
    found = history();
    warn_if_not_fresh(found);
    std::vector<ResumePoint> order;
    for (const Position& position : found.resume_order()) order.push_back({position});
    if (nodes_) order = nodes_->resume_order(found, on_nodes);
    if (step) check_has_step(*step, order);
    Value::List points;
    std::ranges::transform(order, std::back_inserter(points), &ResumePoint::to_value);
    return Value::list(std::move(points));
  };
  const auto list = [&] { return nodes_ ? Value::list_of(nodes_->list()) : Value::list({}); };
  const auto points =
      operation(formatted("resume{} from", step ? formatted(" of step {}", *step) : ""))
          .exchange<Value, Value>(Round::kLast, {.offer = list, .take = take, .decide = choose});
  std::vector<ResumePoint> order;
  std::ranges::transform(points.as_list(), std::back_inserter(order), ResumePoint::of_value);
  return order;
}

// Nothing if the nodes lack a part of it.
std::optional<Restored> ManagerCore::restore_point(
    const ResumePoint& point, const std::function<const LiveState&()>& describe,
    const RestoreRequest& request) const {
  if (point.is_on_nodes()) return nodes_->restore(point, describe, request);
  const Location checkpoint = directory_.value() / point.position.directory_name();
  try {
    return restore_state([&] { return std::make_shared<NativeSource>(checkpoint); }, describe,
                         request);
  } catch (const NotFoundError&) {
    if (checkpoint.stat()) throw;
    throw ReplacedError(checkpoint.quoted() +
                        " was pruned just before it could be read. Try again");
  }
}

std::optional<Restored> ManagerCore::restore(std::optional<int64_t> step,
                                             const std::function<const LiveState&()>& describe,
                                             RestoreRequest request) {
  wait();
  resumed_ = true;
  if (!directory_) return std::nullopt;
  request.options = restore_options(std::move(request.options));
  request.checked_exclusions = options_.save.exclude;
  History found;
  const std::vector<ResumePoint> order = agree_on_order(step, found);
  if (nodes_ && !step) nodes_->warn_of_unusable_steps(order);

  const auto read = [&](const ResumePoint& it) { return restore_point(it, describe, request); };
  Attempts attempts = try_in_turn(step ? points_at(*step, order) : order, read);
  if (attempts.restored) {
    continue_from(attempts.last, *attempts.restored, order, std::move(found), step.has_value());
    return std::move(attempts.restored);
  }
  if (attempts.damage && step) throw CorruptionError(*attempts.damage);
  if (attempts.damage) {
    throw CorruptionError(formatted(
        "no checkpoint in {} is sound. The oldest: {}. To start afresh, pass overwrite=True",
        directory_->quoted(), attempts.damage->message()));
  }
  if (step) {
    throw NotFoundError(
        formatted("too much of step {} is gone from the nodes, and {} does not have it", *step,
                  directory_->quoted()));
  }
  if (!order.empty()) {
    warn_of_lost_steps(order[0], std::nullopt);
    nodes_->continue_from(std::nullopt, found, {}, std::nullopt);
    committed_.reset();
  }
  return std::nullopt;
}

// `point` has been restored, and `is_chosen` if the user has named it.
void ManagerCore::continue_from(const ResumePoint& point, const Restored& result,
                                const std::vector<ResumePoint>& order, History found,
                                bool is_chosen) {
  if (nodes_) {
    nodes_->note_restore(is_chosen);
    // What a resume has passed over is of no more use, but what a rollback has may be.
    nodes_->continue_from(point, found, is_chosen ? std::span(order) : std::span(&point, 1),
                          result.source->summary().record);
  }
  guard_->accept(std::move(found));
  note_restored(point.position, result);
  const bool is_furthest = !order.empty() && point.position == order[0].position;
  if (!is_chosen) warn_of_lost_steps(order[0], point.position);
  if (!is_chosen && !point.is_on_nodes()) guard_->warn_of_foreign_rollback(point.position);
  if (is_furthest && !options_.read_only && !point.is_on_nodes()) finish_pruning(point.position);
  if (is_chosen && !order.empty() && !is_furthest && is_writer()) {
    log_warning(
        formatted("rolled back to {}: the next save supersedes all up to {}. To look at a step "
                  "without that, restore from path(step)",
                  point.position.to_string(), order[0].position.to_string()));
  }
}

void ManagerCore::note_restored(const Position& position, const Restored& result) {
  committed_ = restored_ = position;
  in_restored_epoch_ = true;
  since_save_ = {};
  loops_.resume(result.source->summary().record.value_or(StepRecord()), position.step);
}

// The last life may have ended between a commit and its pruning.
void ManagerCore::finish_pruning(const Position& restored) {
  GroupOperation pruning = operation("pruning of");
  std::vector<HistoryEntry> expired;
  const auto choose = [&] { return !(expired = guard_->expired_before(restored)).empty(); };
  if (!pruning.from_first(Round::kLast, choose).as_bool()) return;
  pruner_->start(std::move(pruning), std::move(expired));
  wait_for_pruning_if_blocking();
}

}  // namespace torchcairn
