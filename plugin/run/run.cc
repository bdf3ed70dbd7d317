#include "run/run.h"

#include <ranges>

#include "base/language.h"
#include "base/log.h"
#include "base/text.h"
#include "format/assets.h"
#include "format/receipts.h"
#include "run/fresh_start.h"
#include "run/leftovers.h"
#include "run/step_index.h"
#include "save/background.h"

namespace torchcairn {
namespace {

// A reader can be too late for a step that a live job has just replaced on the nodes.
constexpr int kMostLooksOfReader = 5;
constexpr std::string_view kAdviceToOverwrite = ". To start afresh, pass overwrite=True";

std::string lost_steps_text(const Position& furthest, const Position& restored) {
  const int64_t lost = furthest.step - restored.step;
  return formatted("too much of {} is gone from the nodes, so the run resumes from {}. {} {} lost",
                   furthest.to_string(), restored.to_string(), lost,
                   lost == 1 ? "step was" : "steps were");
}

// Why a resume must not go on from the step.
std::optional<CheckpointError> objection_to(const Step& step, std::span<const Step> all,
                                            const Location& run, const Naming& naming) {
  const std::string path = (run / step.name).quoted();
  if ((step.standing == Standing::kForeign && naming.is_own()) || !step.is_numbered) {
    return AlreadyExistsError(formatted(
        "{} {}. To resume from it, call {} instead", quote(step.name),
        step.is_numbered ? "is another program's checkpoint" : "does not say which step it is",
        restore_text((run / step.name).path())));
  }
  if (!step.diverged) return std::nullopt;
  std::string message = divergence_text(step, run);
  if (!naming.is_own())
    return DivergenceError(message + ". To resume from it or from an earlier step, pass its path");
  if (const Step* finite = last_finite_step(all))
    message += formatted(". The last finite step is {0}, which restore({0}) goes back to",
                         finite->position.step);
  if (!step.position.recovery) {
    message += formatted(". To take it as it is, call restore({})", step.position.step);
  } else {
    message += step.is_on_nodes
                   ? std::string(kAdviceToOverwrite)
                   : formatted(". To resume from the checkpoint before it, delete {}", path);
  }
  return DivergenceError(message);
}

// Nothing says whether they belong to this run, so the user has to name one where it may matter.
void mind_steps_named_otherwise(const History& main, const Location& run,
                                std::vector<Step>& order) {
  std::vector<Step> others = main.steps_named_otherwise(run);
  if (others.empty()) return;
  Step& other = others.back();
  const std::string path = (run / other.name).quoted();
  const Step& furthest = order[0];
  if (other.position > furthest.position && furthest.readable &&
      other.summary.time > furthest.summary.time) {
    throw AlreadyExistsError(
        formatted("{} is further on than {}, and newer. Name the one to resume from: restore({}) "
                  "or restore({})",
                  path, furthest.to_string(), other.position.step, furthest.position.step));
  }
  other.failure = AlreadyExistsError(
      formatted("only {} is left to resume from. If it belongs to this run, call restore({}){}",
                path, other.position.step, kAdviceToOverwrite));
  order.push_back(std::move(other));
}

template <typename Part>
Part unless_gone(std::optional<Part> part, const Step& step) {
  if (!part) throw CorruptionError(formatted("a part of {} is gone", step.to_string()));
  return std::move(*part);
}

}  // namespace

Run::Run(Location directory, const ManagerOptions& options, Naming naming)
    : options_(options),
      main_(std::make_shared<DirectoryTier>(std::move(directory), options, std::move(naming))) {
  options_.save.write_assets = nullptr;
  if (options_.read_only) return;
  History found;
  meet_nodes([&] { return open_directory(found); });
  Survey survey;
  // A damaged manifest is nothing to continue.
  const std::vector<Step> furthest = agree_on(
      "opening of", survey, [&] { return std::move(found); },
      [&](const Survey& it) {
        for (const Step& step : std::views::reverse(it.steps)) {
          const bool is_librarys = step.standing == Standing::kForeign && !this->naming().is_own();
          if (!step.readable && !step.is_on_nodes && !is_librarys) continue;
          std::vector<Step> one = {step};
          if (const auto objection = unseen_nodes(it))
            one[0].failure = AlreadyExistsError(*objection);
          return one;
        }
        return std::vector<Step>();
      });
  continue_from(furthest.empty() ? std::nullopt : std::optional(furthest[0]), /*is_chosen=*/false,
                std::move(survey));
}

void Run::meet_nodes(const std::function<std::optional<NodeLine>()>& find_line) {
  const Value folder = main_->operation("opening of").from_first(Round::kLast, [&] {
    return folder_on_nodes(directory(), find_line());
  });
  if (options_.node_directory)
    nodes_ = std::make_shared<NodeTier>(main_, options_, folder.as_string());
}

std::optional<NodeLine> Run::open_directory(History& found) {
  // An earlier manager of this process may still be writing here.
  finish_background_saves();
  if (has_manifest(directory())) {
    throw AlreadyExistsError(directory().quoted() +
                             " is a single checkpoint. Give the manager a directory of its own");
  }
  clear_stale_caches();
  found = options_.overwrite ? History::survey(directory(), naming()) : history();
  const std::optional<NodeLine> line = own_node_line(directory(), found.record());
  (options_.overwrite ? History() : found).ranking(options_.metric, options_.mode).maximizes();
  if (!options_.overwrite && !options_.resume.value_or(true) &&
      (line || !found.entries().empty())) {
    throw AlreadyExistsError(formatted("{} holds a run. Pass {} to continue it, or {} to delete it",
                                       directory().quoted(), flag_text("resume", true),
                                       flag_text("overwrite", true)));
  }
  make_directories(directory());
  if (options_.overwrite) {
    reset_run_record(directory(), found.record().highest_sequence(found.entries()));
    for (const Step& step : found.entries())
      remove_checkpoint(directory() / step.name, /*everything=*/!naming().is_own());
    found = History();
    found.keep_to(naming());
    remove_leftovers(directory(), found, "");
    remove_index(directory());
  }
  return line;
}

void Run::clear_stale_caches() const {
  History::clear_stale_caches(directory(),
                              naming().is_own() ? std::nullopt : std::optional(naming()));
}

// Once the user has asked for a new run, steps under other names are not this one's.
History Run::history() const {
  if (!naming().is_own()) return History::scan(directory(), naming());
  const std::optional<Naming> own = options_.overwrite ? std::optional(Naming()) : std::nullopt;
  if (!directory().is_on_object_store()) return History::scan(directory(), own);
  std::unique_lock lock(last_look_mutex_);
  History found = std::exchange(last_look_, History());
  lock.unlock();
  if (found.entries().empty()) found = read_index(directory());
  if (own) found.keep_to(*own);
  found.revalidate(directory());
  lock.lock();
  return last_look_ = std::move(found);
}

std::string Run::path(int64_t step) const {
  const Location own = directory() / naming().name_of({step});
  if (has_manifest(own)) return own.path();
  const History found = history();
  if (const Step* other = found.find({step})) return (directory() / other->name).path();
  for (const Step& other : found.steps_named_otherwise(directory())) {
    if (other.position == Position{step}) return (directory() / other.name).path();
  }
  const std::vector<int64_t> steps = found.steps();
  throw NotFoundError(formatted("the run has no step {}. It has {}", step,
                                steps.empty() ? "none" : join(steps, ", ")));
}

// Only rank 0 gets the survey. All get the steps that it chooses.
std::vector<Step> Run::agree_on(const std::string& topic, Survey& survey,
                                const std::function<History()>& look, const Choice& choose) {
  std::map<std::string, Step> on_nodes;
  const auto decide = [&] {
    survey = {look()};
    survey.line = own_node_line(directory(), survey.main.record());
    std::ranges::copy_if(survey.main.entries(), std::back_inserter(survey.steps),
                         std::not_fn(&Step::superseded));
    const size_t in_main = survey.steps.size();
    // A closed run's steps are all in the main directory, by names that only the library knows.
    if (naming().is_none() && survey.line && survey.line->is_closed) on_nodes.clear();
    for (const auto& [name, step] : on_nodes) {
      if (survey.line && survey.line->has(step.position, name)) {
        survey.steps.push_back(step);
      } else {
        survey.furthest_stray = std::max(survey.furthest_stray, {step.position});
      }
    }
    // Of equals, the one on the nodes is quicker to read.
    if (survey.steps.size() > in_main) std::ranges::stable_sort(survey.steps, {}, &Step::position);
    mark_diverged(survey.steps);
    return Value::list_of(choose(survey) | std::views::transform(&Step::to_value));
  };
  const auto chosen = main_->operation(topic).exchange<Value, Value>(
      Round::kLast,
      {.offer = [&] { return nodes_ ? nodes_->list() : Value::list({}); },
       .take = [&](int, const Value& listed) { NodeTier::add_listed(listed, on_nodes); },
       .decide = decide});
  std::vector<Step> steps;
  std::ranges::transform(chosen.as_list(), std::back_inserter(steps), Step::of_value);
  return steps;
}

// For a writer that has no nodes to ask, though the run may have gone further there.
std::optional<std::string> Run::unseen_nodes(const Survey& survey) const {
  if (nodes_ || options_.read_only || !survey.line || survey.line->is_closed) return std::nullopt;
  const std::optional<int64_t> latest = survey.main.latest_step();
  const std::string way = naming().is_own() ? formatted("call restore({})", latest.value_or(0))
                                            : "pass the path of a step to resume from";
  return formatted(
      "{} may have newer steps on its nodes. To resume from those, pass its node_directory. To "
      "give them up, {}",
      directory().quoted(),
      latest || naming().is_none() ? way : "pass " + flag_text("overwrite", true));
}

void Run::check_nothing_is_left(const Survey& survey) const {
  if (options_.read_only && !directory().stat())
    throw NotFoundError(
        formatted("there is no run at {}: the path does not exist", directory().quoted()));
  if (survey.line && !survey.line->is_closed) {
    throw NotFoundError(
        formatted("{} has steps only on its nodes, and {}{}", directory().quoted(),
                  nodes_ ? "none of these nodes has one. If their directories are away, mount them"
                         : "this manager has no node_directory",
                  kAdviceToOverwrite));
  }
  if (!options_.overwrite && options_.resume.value_or(true) && naming().is_own())
    check_fresh_start(directory(), survey.main);
}

// Furthest first. A damaged manifest is tried in its place, so that it is not passed over in
// silence.
std::vector<Step> Run::to_resume(const Survey& survey, std::optional<int64_t> before) const {
  if (const std::optional<std::string> objection = unseen_nodes(survey))
    throw AlreadyExistsError(*objection);
  std::vector<Step> order(survey.steps.rbegin(), survey.steps.rend());
  for (Step& step : order) step.failure = objection_to(step, survey.steps, directory(), naming());
  std::erase_if(order, [&](const Step& it) { return before && it.position.step >= *before; });
  if (before || naming().is_none()) return order;
  if (order.empty()) check_nothing_is_left(survey);
  if (!order.empty()) {
    mind_steps_named_otherwise(survey.main, directory(), order);
    warn_of_unfinished_steps(directory(), survey.main, order[0].position);
  }
  if (const auto& line = survey.main.record().nodes; line && !line->is_closed && !survey.line) {
    log_warning(formatted("{} came from {}, and any newer steps on the nodes stay with that path",
                          directory().quoted(), quote(line->run_path)));
  }
  if (survey.furthest_stray && (order.empty() || survey.furthest_stray > order[0].position)) {
    log_warning(
        formatted("a node has {}, which does not count, and which the next save removes. {} has "
                  "since been removed, overwritten or rolled back",
                  survey.furthest_stray->to_string(), directory().quoted()));
  }
  if (nodes_ && survey.line && !survey.line->is_closed &&
      std::ranges::none_of(order, &Step::is_on_nodes)) {
    log_warning(
        formatted("none of these nodes has a step of {}, so any that were saved after {} are lost",
                  directory().quoted(), order[0].position.to_string()));
  }
  return order;
}

// A step that the user has named is restored even if it no longer counts.
std::vector<Step> Run::to_restore(const Survey& survey, int64_t step) const {
  std::vector<Step> found;
  std::ranges::copy_if(std::views::reverse(survey.steps), std::back_inserter(found),
                       [&](const Step& it) { return it.position == Position{step}; });
  if (const Step* superseded = survey.main.find({step}); found.empty() && superseded != nullptr)
    found.push_back(*superseded);
  if (found.empty()) {
    std::ranges::copy_if(survey.main.steps_named_otherwise(directory()), std::back_inserter(found),
                         [&](const Step& it) { return it.position == Position{step}; });
  }
  if (found.empty()) {
    const std::vector<int64_t> steps = survey.main.steps();
    const Step* last = survey.steps.empty() ? nullptr : &survey.steps.back();
    const bool names_nodes = last != nullptr && last->is_on_nodes && !last->position.recovery;
    throw NotFoundError(formatted(
        "the run has no step {}. It has {}{}", step, steps.empty() ? "none" : join(steps, ", "),
        names_nodes ? formatted(", and {} on the nodes", last->position.step) : ""));
  }
  if (found[0].standing == Standing::kForeign)
    found[0].failure = objection_to(found[0], {}, directory(), naming());
  if (!options_.read_only && naming().is_own() && !survey.steps.empty() &&
      survey.steps.back().position > Position{step}) {
    log_warning(
        formatted("rolling back to step {}: the next save supersedes all up to {}. To look at a "
                  "step without that, restore from path(step)",
                  step, survey.steps.back().position.to_string()));
  }
  return found;
}

const Tier& Run::tier_of(const Step& step) const {
  return step.is_on_nodes ? static_cast<const Tier&>(*nodes_) : *main_;
}

const Step* Run::try_in_turn(std::span<const Step> steps, const Reader& read,
                             bool is_chosen) const {
  const auto read_unless_refused = [&](const Step& step) {
    if (step.failure) throw_error(step.failure->kind(), std::string(step.failure->message()));
    return read(step);
  };
  if (is_chosen && steps.size() == 1) return read_unless_refused(steps[0]) ? steps.data() : nullptr;
  return first_sound(directory(), steps, read_unless_refused, is_chosen ? "" : kAdviceToOverwrite);
}

std::optional<Restored> Run::restore(std::optional<int64_t> step,
                                     const std::function<const LiveState&()>& describe,
                                     const RestoreRequest& request) {
  std::optional<Restored> restored;
  resume(step, std::nullopt, [&](const Step& tried) {
    const Stopwatch stopwatch;
    restored = tier_of(tried).restore(tried, describe, request);
    if (!restored) return false;
    log_info(formatted("resumed from {}: {} in {}",
                       tried.is_on_nodes ? tried.to_string() : restored->source->path(),
                       size_text(restored->source->summary().tensor_bytes),
                       seconds_text(stopwatch.seconds())));
    return true;
  });
  return restored;
}

std::optional<ShownFiles> Run::choose(std::optional<int64_t> step, std::optional<int64_t> before,
                                      const FileRequest& request) {
  std::optional<ShownFiles> shown;
  resume(step, before, [&](const Step& tried) {
    const Location folder = Location::resolve(request.folder);
    if (folder.stat()) remove_tree(folder);  // Holds parts of a step that was passed over.
    return (shown = tier_of(tried).show(tried, request)).has_value();
  });
  return shown;
}

ShownFiles Run::show_start(const FileRequest& request) const {
  return unless_gone(tier_of(start_.value()).show(*start_, request), *start_);
}

Restored Run::restore_start(const std::function<const LiveState&()>& describe,
                            const RestoreRequest& request) const {
  return unless_gone(tier_of(start_.value()).restore(*start_, describe, request), *start_);
}

void Run::resume(std::optional<int64_t> step, std::optional<int64_t> before, const Reader& read) {
  // The job may have started since the reader was opened.
  if (options_.read_only && options_.node_directory)
    meet_nodes([&] { return own_node_line(directory(), history().record()); });
  Survey survey;
  const auto agree = [&] {
    return agree_on(
        formatted("resume{} from", step ? formatted(" of step {}", *step) : ""), survey,
        [&] {
          if (!options_.read_only) clear_stale_caches();
          return history();
        },
        [&](const Survey& it) { return step ? to_restore(it, *step) : to_resume(it, before); });
  };
  std::vector<Step> steps = agree();
  const Step* served = try_in_turn(steps, read, step.has_value());
  for (int looks = 1;
       options_.read_only && nodes_ && served != steps.data() && looks < kMostLooksOfReader;
       ++looks) {
    std::vector<Step> again = steps.empty() ? steps : agree();
    if (again.empty() || again[0].name == steps[0].name) break;
    steps = std::move(again);
    served = try_in_turn(steps, read, step.has_value());
  }
  if (served == nullptr && !steps.empty() && !naming().is_none()) {
    throw NotFoundError(formatted("too much of {} is gone from the nodes, and {} does not have {}",
                                  steps[0].position.to_string(), directory().quoted(),
                                  step ? "it" : formatted("any step{}", kAdviceToOverwrite)));
  }
  if (served != nullptr && steps[0].is_on_nodes && served->position != steps[0].position)
    log_warning(lost_steps_text(steps[0].position, served->position));
  continue_from(served == nullptr ? std::nullopt : std::optional(*served), step.has_value(),
                std::move(survey));
}

void Run::continue_from(std::optional<Step> step, bool is_chosen, Survey survey) {
  start_ = std::move(step);
  if (options_.read_only) return;
  HistoryGuard::Fork fork{.is_chosen = is_chosen};
  if (start_) fork.from = start_->position;
  if (start_ && !start_->is_on_nodes) fork.name = start_->name;
  const bool is_first_rank = !options_.save.group || options_.save.group->rank() == 0;
  main_->guard().accept(survey.main, fork);
  const auto leaders_of = [&](bool counts_nodes) {
    if (!is_first_rank) return Leaders();
    Leaders leaders(main_->guard().ranking(), options_.keep_best.value_or(0));
    for (const Step& it : survey.steps) {
      const bool is_kept = it.is_on_nodes ? counts_nodes : survey.main.naming().is_own();
      if (is_kept && it.position <= fork.from && !it.position.recovery && !it.diverged)
        leaders.add(it.position.step, it.record.metrics);
    }
    return leaders;
  };
  // No step is turned down for one that has yet to be persisted.
  leaders_ = leaders_of(/*counts_nodes=*/false);
  if (!nodes_) return;
  nodes_->continue_from(start_, is_chosen, survey.steps, survey.line,
                        leaders_of(/*counts_nodes=*/true));
}

Tier& Run::tier_for_saving() {
  if (start_ && start_->failure)
    throw_error(start_->failure->kind(), std::string(start_->failure->message()));
  return front();
}

std::optional<Location> Run::previous(const Position& committed) const {
  if (nodes_) return nodes_->continued();
  return directory() /
         (start_ && start_->position == committed ? start_->name : naming().name_of(committed));
}

void Run::add_extras(const Position& position, const SaveOptions& extras,
                     const std::function<void()>& check) {
  front().persist_newest();
  front().join();
  const auto offer = [&] {
    check();
    Value::List names;
    for (const auto& [name, asset] : extras.assets) names.emplace_back(name);
    return Value::list(std::move(names));
  };
  const auto take = [&](int rank, const Value& names) {
    check_first_rank_has(extras, rank, names);
  };
  const auto add = [&] {
    main_->guard().add_extras(position, extras);
    return Value();
  };
  main_->operation("adding of assets to")
      .exchange<Value, Value>(Round::kLast, {.offer = offer, .take = take, .decide = add});
}

void Run::claim_start() const {
  if (nodes_) nodes_->claim_newest();
}

}  // namespace torchcairn
