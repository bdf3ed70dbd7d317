#include "run/history_guard.h"

#include "base/log.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "format/commit.h"
#include "format/hash.h"
#include "format/names.h"
#include "run/leftovers.h"
#include "run/retention.h"
#include "run/step_index.h"
#include "save/added_extras.h"

namespace torchcairn {
namespace {

constexpr std::string_view kAdviceForRivals =
    "such as another life of this job. Stop one of the two. To continue from the furthest step, "
    "call restore()";

std::string branch_in(const RunRecord& record) { return record.nodes ? record.nodes->branch : ""; }

// Entries go as their steps do, so fewer are no news.
bool says_nothing_new(const RunRecord& found, const RunRecord& known) {
  return branch_in(found) == branch_in(known) &&
         std::ranges::all_of(found.superseded, [&](const auto& step) {
           const auto same = known.superseded.find(step.first);
           return same != known.superseded.end() && same->second == step.second;
         });
}

}  // namespace

HistoryGuard::HistoryGuard(Location directory, ManagerOptions options, Naming naming)
    : directory_(std::move(directory)), options_(std::move(options)), naming_(std::move(naming)) {
  options_.save = {};
}

void HistoryGuard::accept(History history, Fork fork) {
  const std::scoped_lock lock(mutex_);
  const Ranking ranking = history.ranking(options_.metric, options_.mode);
  if (ranking.mode) ranking_ = ranking;
  history_ = std::move(history);
  history_.keep_to(naming_);
  fork_ = std::move(fork);
  known_commits_.clear();
  for (const Step& step : history_.entries()) known_commits_.insert(step.commit_name());
  known_record_ = history_.record();
  attempted_record_.reset();
}

Ranking HistoryGuard::ranking() const {
  const std::scoped_lock lock(mutex_);
  return ranking_;
}

void HistoryGuard::consult(const std::function<void(const History&)>& look) const {
  const std::scoped_lock lock(mutex_);
  look(history_);
}

void HistoryGuard::check_commit(const Position& position, const std::string& commit) const {
  if (known_commits_.contains(commit)) return;
  throw ConflictError(formatted("another writer has committed {} to {}, {}", position.to_string(),
                                directory_.quoted(), kAdviceForRivals));
}

void HistoryGuard::check_known(const Position& position, const std::string& save_id) const {
  const std::scoped_lock lock(mutex_);
  const std::string name = naming_.name_of(position);
  if (known_commits_.contains(formatted("{}/{}", name, save_id))) return;
  const Step found = read_step(directory_, name, naming_);  // Perhaps trimmed or copied since.
  check_commit(position, found.summary.save_id == save_id ? found.commit_name() : "");
}

void HistoryGuard::check_record() {
  const RunRecord& found = history_.record();
  if (!says_nothing_new(found, known_record_) &&
      !(attempted_record_ && says_nothing_new(found, *attempted_record_))) {
    throw ConflictError(formatted("another writer has rolled {} back or saved it to its nodes, {}",
                                  directory_.quoted(), kAdviceForRivals));
  }
  known_record_ = found;
  attempted_record_.reset();
}

void HistoryGuard::look_again() {
  try {
    history_.refresh(directory_);
    for (const Step& step : history_.entries()) {
      if (step.was_read && history_.record().cuts_off(step, hash_of(directory_.path())))
        known_commits_.insert(step.commit_name());
      if (step.was_read && step.readable) check_commit(step.position, step.commit_name());
    }
    check_record();
  } catch (const CheckpointError&) {
    // What has not passed the check must be read again.
    history_.forget([&](const Step& step) { return !known_commits_.contains(step.commit_name()); });
    throw;
  }
}

// The record lists the steps that are superseded by the last look, and none that is gone.
RunRecord HistoryGuard::present_record() const {
  RunRecord record{.cuts = known_record_.cuts, .nodes = known_record_.nodes};
  // The factor allows for clocks that differ.
  const double longest_ago = seconds_since_1970() - 4 * kLifeOfRequest;
  std::erase_if(record.cuts, [&](const RunRecord::Cut& cut) { return cut.time < longest_ago; });
  for (const Step& step : history_.entries()) {
    if (!step.superseded) continue;
    const RunRecord::Superseded* listed = known_record_.find(step);
    record.superseded[step.name] = {step.summary.identity(),
                                    listed != nullptr ? listed->kept_until : 0};
  }
  return record;
}

void HistoryGuard::store(RunRecord record, bool even_if_unchanged) {
  record.is_stored = !record.superseded.empty() || !record.cuts.empty() || record.nodes ||
                     has_released_rollbacks(history_.entries());
  const bool is_same = record.is_stored == known_record_.is_stored &&
                       record.superseded == known_record_.superseded &&
                       record.cuts == known_record_.cuts;
  if (is_same && !(even_if_unchanged && record.is_stored)) return;
  attempted_record_ = record;
  record.is_stored ? write_run_record(directory_, record) : remove_run_record(directory_);
  known_record_ = std::move(record);
}

// The record is written even if nothing has changed, since one of its copies may be damaged or old.
void HistoryGuard::start_line(const std::optional<NodeLine>& nodes) {
  const std::scoped_lock lock(mutex_);
  if (!fork_) return;
  look_again();
  RunRecord record = present_record();
  record.nodes = nodes;
  const uint64_t sequence = record.highest_sequence(history_.entries());
  const int64_t from = fork_->from ? fork_->from->step : INT64_MIN;
  // The step that it goes on from counts again.
  if (record.superseded.erase(fork_->name) > 0)
    std::erase_if(record.cuts, [&](const RunRecord::Cut& cut) { return cut.step < from; });
  const Step* latest = history_.latest();
  if (directory_.is_on_object_store() && latest != nullptr && latest->position.step > from)
    record.cuts.push_back({from, sequence, seconds_since_1970()});
  const uint64_t grace = std::max<int64_t>(options_.keep_last.value_or(0), 2) + 1;
  for (const Step& step : history_.entries()) {
    if (step.counts() && step.position > fork_->from)
      record.superseded[step.name] = {step.summary.identity(),
                                      fork_->is_chosen ? 0 : sequence + grace};
  }
  store(std::move(record), /*even_if_unchanged=*/true);
  fork_.reset();
}

void HistoryGuard::check_on_line(const Step& on_nodes) {
  const std::scoped_lock lock(mutex_);
  look_again();
  if (!known_record_.nodes || !known_record_.nodes->has(on_nodes.position, on_nodes.name))
    throw ConflictError("the run has since gone on from an earlier step");
}

void HistoryGuard::mark_closed() {
  const std::scoped_lock lock(mutex_);
  look_again();
  RunRecord record = present_record();
  if (record.nodes && !std::exchange(record.nodes->is_closed, true))
    store(std::move(record), /*even_if_unchanged=*/true);
}

void HistoryGuard::clear_leftovers(const std::string& own_save) {
  const std::scoped_lock lock(mutex_);
  if (has_cleared_leftovers_) return;
  look_again();
  remove_leftovers(directory_, history_, own_save);
  has_cleared_leftovers_ = true;
}

void HistoryGuard::rank(StepRecord& record) const {
  record.directory_hash = hash_of(directory_.path());
  record.metric = ranking_.metric;
  record.maximize = ranking_.maximizes();
  const Position own{record.step, record.recovery};
  record.best_metric = Step{.name = "", .record = record}.metric(record.metric);
  for (const Step& step : history_.entries()) {
    const std::optional<double> metric = step.metric(record.metric);
    if (!metric || !step.counts() || step.position >= own) continue;
    if (!record.best_metric || (*metric > *record.best_metric) == record.maximize)
      record.best_metric = metric;
  }
}

StepRecord HistoryGuard::complete(StepRecord record, const std::string& save_id) {
  const std::scoped_lock lock(mutex_);
  look_again();
  const Position position{record.step, record.recovery};
  RunRecord lineage = present_record();
  record.sequence = std::max(record.sequence, known_record_.highest_sequence(history_.entries()));
  for (const Step& step : history_.entries()) {
    // A save that was reported as failed may have committed.
    if (step.counts() && step.position > position)
      lineage.superseded[step.name] = {step.summary.identity()};
  }
  store(std::move(lineage));
  ++record.sequence;
  rank(record);

  if (known_commits_.size() > 2 * history_.entries().size()) {
    known_commits_.clear();
    for (const Step& step : history_.entries()) known_commits_.insert(step.commit_name());
  }
  known_commits_.insert(formatted("{}/{}", naming_.name_of(position), save_id));
  return record;
}

const Step& HistoryGuard::step_to_amend(const Position& position) {
  history_.forget([&](const Step& step) { return step.position == position; });
  look_again();
  const Step* step = history_.find(position);
  if (step != nullptr && step->readable) return *step;
  throw NotFoundError(
      formatted("{} has no {} to add to", directory_.quoted(), position.to_string()));
}

void HistoryGuard::add_metrics(const Position& position, const Metrics& metrics) {
  const std::scoped_lock lock(mutex_);
  const Step& step = step_to_amend(position);
  StepRecord record = step.record;
  record.step = position.step;
  for (const auto& [name, value] : metrics) record.metrics[name] = value;
  if (record.metrics == step.record.metrics) return;
  rank(record);
  amend_manifest(directory_ / step.name, step.summary.save_id,
                 [&](Manifest& manifest) { manifest.summary.record = record; });
}

void HistoryGuard::add_extras(const Position& position, const SaveOptions& extras) {
  const std::scoped_lock lock(mutex_);
  const Step& step = step_to_amend(position);
  torchcairn::add_extras(directory_ / step.name, step.summary.save_id, extras);
  history_.forget([&](const Step& it) { return it.position == position; });
  look_again();
}

void HistoryGuard::distrust(const Step& anchor) {
  const std::scoped_lock lock(mutex_);
  unsound_anchors_.insert(anchor.summary.save_id);
}

std::vector<Step> HistoryGuard::expired_after(const Position& committed, bool prunes) {
  const std::scoped_lock lock(mutex_);
  const std::string name = naming_.name_of(committed);
  history_.forget([&](const Step& step) { return step.name == name; });
  try {
    look_again();
    store(present_record());
  } catch (const ConflictError& error) {
    throw ConflictError(
        formatted("{} was written, but {}", committed.to_string(), error.message()));
  } catch (const CheckpointError& error) {
    log_warning(formatted("old steps remain: {}", error.message()));
    return {};
  }
  // Were the new checkpoint gone or damaged, the older ones would be needed.
  if (history_.latest() == nullptr || history_.latest()->name != name) return {};
  const std::vector<Step> expired =
      prunes ? expired_steps(history_, options_, unsound_anchors_) : std::vector<Step>();
  history_.forget([&](const Step& step) {
    return std::ranges::binary_search(expired, step.position, {}, &Step::position);
  });
  if (naming_.is_own()) update_index(directory_, history_, expired.size());
  return expired;
}

void HistoryGuard::tidy_record() {
  const std::scoped_lock lock(mutex_);
  if (!known_record_.is_stored || (known_record_.nodes && known_record_.superseded.empty())) return;
  try {
    look_again();
    store(present_record());
  } catch (const CheckpointError& error) {
    log_info(formatted("the run's record stays as it was: {}", error.message()));
  }
}

}  // namespace torchcairn
