#include "serving/candidates.h"

#include <ranges>

#include "format/names.h"

namespace torchcairn {
namespace {

// If so many in a row are of no use, those before them will hardly be.
constexpr size_t kMostCandidates = 8;

}  // namespace

std::vector<Candidate> Candidates::find(const std::optional<HistoryEntry>& served) {
  std::vector<Candidate> found;
  if ((run_ / kManifestName).stat()) {
    const std::optional<HistoryEntry> only = read_history_entry(run_, {});
    if (only && (!served || served->summary.save_id != only->summary.save_id)) {
      found.push_back({run_, *only});
      found[0].entry.position.step = only->record.step;
    }
    return found;
  }
  history_.refresh(run_);
  for (const HistoryEntry* entry : in_order()) {
    if (found.size() == kMostCandidates) break;
    if (served && entry->commit_name() == served->commit_name()) break;
    if (!served || may_replace(*entry, *served))
      found.push_back({run_ / entry->position.directory_name(), *entry});
  }
  return found;
}

// A step whose manifest is damaged is among them, so that it is reported.
std::vector<const HistoryEntry*> Candidates::in_order() const {
  std::vector<const HistoryEntry*> order;
  for (const HistoryEntry& entry : std::views::reverse(history_.entries())) {
    if (entry.position.recovery || entry.superseded || (wants_best_ && entry.readable)) continue;
    order.push_back(&entry);
  }
  if (!wants_best_) return order;
  const Ranking ranking = history_.ranking("", std::nullopt);
  for (const HistoryEntry* entry : history_.ranked_steps(ranking)) {
    if (entry->metric(ranking.metric)) order.push_back(entry);
  }
  return order;
}

// A listing can miss both a step that has just been pruned and the one that came for it, so an
// older step is no reason to go back. A new run in the same place counts its commits anew.
bool Candidates::may_replace(const HistoryEntry& entry, const HistoryEntry& served) const {
  if (!entry.readable) return entry.position > served.position;
  const HistoryEntry* listed = history_.find(served.position);
  return entry.record.sequence > served.record.sequence ||
         entry.summary.time > served.summary.time || (listed != nullptr && listed->superseded);
}

}  // namespace torchcairn
