#include "serving/candidates.h"

#include <ranges>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "format/names.h"
#include "graph/keys.h"
#include "run/fresh_start.h"

namespace torchcairn {
namespace {

// If so many in a row are of no use, those before them will hardly be.
constexpr size_t kMostCandidates = 8;

}  // namespace

std::vector<Candidate> Candidates::find(const std::optional<Step>& served) {
  if ((run_ / kManifestName).stat()) {
    Step only = read_step(run_.directory(), run_.name(), Naming());
    only.position = {only.record.step};
    std::vector<Candidate> found;
    if (!served || served->summary.save_id != only.summary.save_id) found.emplace_back(run_, only);
    return found;
  }
  history_.refresh(run_);
  if (!std::exchange(has_looked_, true) && history_.entries().empty()) {
    if (const auto others = other_checkpoints_in(run_))
      log_warning(formatted("{} has no step to serve yet, but {}", run_.quoted(), *others));
  }
  std::vector<Candidate> found = before(served);
  // A listing can miss both a step that has just been pruned and the one that came for it.
  if (!served || found.empty() || found[0].entry.summary.time > served->summary.time) return found;
  history_.refresh(run_);
  return before(served);
}

std::vector<Candidate> Candidates::before(const std::optional<Step>& served) const {
  std::vector<Candidate> found;
  bool has_diverged = false;
  for (const Step* step : in_order()) {
    if (found.size() == kMostCandidates ||
        (served && step->commit_name() == served->commit_name() && !step->diverged))
      break;
    if (step->diverged && std::exchange(has_diverged, true)) continue;
    Step& entry = found.emplace_back(run_ / step->name, *step).entry;
    if (step->standing == Standing::kForeign)
      entry.failure = UnsupportedError(
          "it is another program's checkpoint. Convert it with `torchcairn convert`");
    if (step->diverged) {
      entry.failure = DivergenceError(key_text(step->summary.non_finite.value_or(NonFinite()).key) +
                                      " holds NaN or infinity");
    }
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
