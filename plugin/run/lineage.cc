#include "run/lineage.h"

#include <filesystem>
#include <ranges>

#include "format/hash.h"
#include "storage/privacy.h"

namespace torchcairn {
namespace {

// The first release's records list sequences, and only the latest record counts.
void apply_first_release(std::span<Step* const> by_sequence) {
  std::vector<Step*> steps;
  std::ranges::copy_if(by_sequence, std::back_inserter(steps), [](const Step* step) {
    return step->summary.record && step->record.directory_hash.empty();
  });
  for (Step* step : steps)
    step->superseded =
        std::ranges::count(steps.back()->record.superseded, step->record.sequence) > 0;
}

// Of the records that name a commit, the latest decides. One that was copied in from a fork has no
// say about steps that were saved here.
void apply_released_rollbacks(const std::string& directory_hash, std::span<Step> steps) {
  std::vector<Step*> by_sequence;
  std::map<std::string, Step*> by_commit;
  for (Step& step : steps) {
    if (step.readable) by_commit[step.commit_name()] = by_sequence.emplace_back(&step);
  }
  std::ranges::stable_sort(by_sequence, {}, [](const Step* step) { return step->record.sequence; });
  apply_first_release(by_sequence);
  const auto is_from_here = [&](const Step* it) {
    return it->record.directory_hash == directory_hash;
  };
  for (const Step* speaker : by_sequence) {
    const auto mark = [&](const std::vector<std::string>& commits, bool superseded) {
      for (const std::string& commit : commits) {
        const auto named = by_commit.find(commit);
        if (named != by_commit.end() && (is_from_here(speaker) || !is_from_here(named->second)))
          named->second->superseded = superseded;
      }
    };
    mark(speaker->record.rolled_back, true);
    mark(speaker->record.reinstated, false);
  }
}

// A manager without nodes removed that record only after its commit, or not at all.
bool is_overtaken(const RunRecord& record, const std::string& directory_hash,
                  std::span<const Step> steps) {
  return record.released_sequence && record.nodes &&
         std::ranges::any_of(steps, [&](const Step& step) {
           return step.record.sequence > record.released_sequence &&
                  step.record.directory_hash == directory_hash &&
                  !record.nodes->has(step.position, step.summary.save_id);
         });
}

}  // namespace

void mark_superseded(const Location& run, RunRecord& record, std::span<Step> steps) {
  const std::string directory_hash = hash_of(run.path());
  if (is_overtaken(record, directory_hash, steps))
    record = {.is_stored = true, .released_sequence = 0};
  for (Step& step : steps) step.superseded = false;
  if ((!record.is_stored || record.released_sequence) && has_released_rollbacks(steps))
    apply_released_rollbacks(directory_hash, steps);
  for (Step& step : steps)
    step.superseded |= record.find(step) != nullptr || record.cuts_off(step, directory_hash);
}

bool has_released_rollbacks(std::span<const Step> steps) {
  return std::ranges::any_of(steps, [](const Step& step) {
    return !step.record.rolled_back.empty() || !step.record.superseded.empty();
  });
}

// A directory that has been moved, or is reached by another path, has left nothing else at the old.
std::optional<NodeLine> own_node_line(const Location& run, const RunRecord& record) {
  if (!record.nodes) return std::nullopt;
  const std::filesystem::path before = record.nodes->run_path;
  if (before.empty() || before == run.path()) return record.nodes;
  std::error_code ignored;
  const bool is_copy =
      !has_permissions(run) || (std::filesystem::exists(before / "run.pb", ignored) &&
                                !std::filesystem::equivalent(before, run.path(), ignored));
  return is_copy ? std::nullopt : record.nodes;
}

bool DivergenceCheck::has_diverged(const Summary& next) {
  if (!next.non_finite) return false;
  if (next.non_finite->has_nan && next.record && next.record->diverged_before_first_step)
    return true;
  fewest_ = std::min(fewest_.value_or(UINT64_MAX), next.non_finite->count);
  return next.non_finite->count > fewest_;
}

void mark_diverged(std::span<Step> steps) {
  DivergenceCheck check;
  for (Step& step : steps) {
    DivergenceCheck aside = check;
    step.diverged = (step.superseded ? aside : check).has_diverged(step.summary);
  }
}

const Step* last_finite_step(std::span<const Step> steps) {
  for (const Step& step : std::views::reverse(steps)) {
    if (step.counts() && !step.diverged && !step.position.recovery) return &step;
  }
  return nullptr;
}

}  // namespace torchcairn
