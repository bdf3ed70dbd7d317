#include "serving/candidates.h"

#include <ranges>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "format/names.h"
#include "format/receipts.h"
#include "graph/keys.h"
#include "interop/address.h"
#include "run/fresh_start.h"

namespace torchcairn {
namespace {

// If so many in a row are of no use, those before them will hardly be.
constexpr size_t kMostCandidates = 8;

}  // namespace

bool RunWatch::has_changed(const Location& run, const History& history) {
  seen_ = telling_names(run, history);
  std::ranges::sort(seen_);
  // Whoever repairs a manifest puts it under the name that it had.
  const auto is_damaged = [](const Step& step) {
    return step.standing == Standing::kCommitted && !step.readable;
  };
  if (seen_ == accepted_ && std::ranges::none_of(history.entries(), is_damaged)) return false;
  accepted_.reset();
  return true;
}

// All of a small run's. Of a large one, those at its top, and those where the next change will be.
std::vector<std::string> RunWatch::telling_names(const Location& run, const History& history) {
  constexpr size_t kNamesInTwoRequests = 2000;
  FileSystem& fs = run.fs();
  if (!has_many_files_ && history.has_few_files()) {
    if (std::optional<std::vector<std::string>> all = fs.files_below(run.path())) {
      has_many_files_ = all->size() >= kNamesInTwoRequests;
      if (!has_many_files_) return std::move(*all);
    }
  }
  std::vector<std::string> names = fs.names(run.path());
  const size_t at_top = names.size();
  const Step* latest = history.latest();
  const auto add = [&](const Step& step, std::string_view prefix) {
    for (const FileInfo& entry : fs.list_starting_with((run / step.name).path(), prefix))
      names.push_back(formatted("{}/{}", step.name, entry.name));
  };
  for (const Step& step : history.unfinished()) {
    if (latest == nullptr || step.position > latest->position) add(step, "");
  }
  if (latest != nullptr && names.size() == at_top) add(*latest, kReceiptPrefix);
  return names;
}

void Candidates::look() {
  only_.reset();
  const bool is_file =
      has_checkpoint_ending(run_.name()) && standing_of(run_, "") == Standing::kCommitted;
  if (is_file || has_manifest(run_)) {
    history_ = History();
    only_ = read_step(run_.directory(), run_.name(), is_file ? Naming(run_.name(), "") : Naming());
    only_->position = {only_->record.step};
    only_->is_numbered = only_->summary.record.has_value();
    only_->diverged = only_->summary.non_finite.value_or(NonFinite()).has_nan;
    return;
  }
  const std::optional<FileInfo> info = takes_foreign_ ? run_.stat() : std::nullopt;
  if (!info || info->is_directory) history_.refresh(run_);
  if (info && (history_.entries().empty() || history_.naming().is_guess()) && holds_a_model(run_))
    only_ = {.name = run_.name(), .standing = Standing::kForeign, .is_numbered = false};
}

// What is watched depends on what was found, so a look is followed by another check.
void Candidates::look_if_changed() {
  if (!run_.is_on_object_store()) return look();
  for (int looks = 0; looks < 2 && watch_.has_changed(run_, history_); ++looks) {
    look();
    if (!only_ || only_->readable) watch_.accept();
  }
}

std::vector<Candidate> Candidates::find(const std::optional<Step>& served) {
  look_if_changed();
  if (only_) {
    std::vector<Candidate> found;
    if (!served || served->summary.save_id != only_->summary.save_id)
      found.push_back(judged(run_, *only_));
    return found;
  }
  if (!std::exchange(has_looked_, true) && history_.entries().empty()) {
    if (const auto others = other_checkpoints_in(run_))
      log_warning(formatted("{} has no step to serve yet, but {}", run_.quoted(), *others));
  }
  std::vector<Candidate> found = before(served);
  // A listing can miss both a step that has just been pruned and the one that came for it.
  if (!served || found.empty() || found[0].entry.summary.time > served->summary.time) return found;
  look_if_changed();
  return before(served);
}

Candidate Candidates::find_step(int64_t number) {
  look_if_changed();
  if (only_ && history_.entries().empty()) {
    if (only_->position.step == number) return judged(run_, *only_);
    throw NotFoundError(
        formatted("{} is not the directory of a run, so it has no step {}", run_.quoted(), number));
  }
  const Step& step = numbered_step_of(history_, run_, number);
  return judged(run_ / step.name, step);
}

Candidate Candidates::judged(Location location, Step step) const {
  if (step.standing == Standing::kForeign && !takes_foreign_)
    step.failure = UnsupportedError(
        "it is another program's checkpoint. Convert it with `torchcairn convert`");
  if (step.diverged) {
    step.failure = DivergenceError(key_text(step.summary.non_finite.value_or(NonFinite()).key) +
                                   " holds NaN or infinity");
  }
  return {std::move(location), std::move(step)};
}

std::vector<Candidate> Candidates::before(const std::optional<Step>& served) const {
  std::vector<Candidate> found;
  bool has_diverged = false;
  for (const Step* step : in_order()) {
    if (found.size() == kMostCandidates ||
        (served && step->commit_name() == served->commit_name() && !step->diverged))
      break;
    if (step->diverged && std::exchange(has_diverged, true)) continue;
    found.push_back(judged(run_ / step->name, *step));
  }
  return found;
}

// A step whose manifest is damaged is among them, so that it is reported.
std::vector<const Step*> Candidates::in_order() const {
  std::vector<const Step*> order;
  for (const Step& step : std::views::reverse(history_.entries())) {
    if (step.position.recovery || step.superseded || (wants_best_ && step.counts())) continue;
    order.push_back(&step);
  }
  if (!wants_best_) return order;
  const Ranking ranking = history_.ranking();
  for (const Step* step : history_.ranked_steps(ranking)) {
    if (step->metric(ranking.metric)) order.push_back(step);
  }
  return order;
}

}  // namespace torchcairn
