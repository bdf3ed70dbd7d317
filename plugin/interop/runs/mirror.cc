#include "interop/runs/mirror.h"

#include <algorithm>

#include "base/text.h"

namespace torchcairn {
namespace {

const Step* same_save_in(const History& history, const Step& step) {
  const auto found = std::ranges::find(history.entries(), step.commit_name(), &Step::commit_name);
  return found == history.entries().end() ? nullptr : &*found;
}

[[noreturn]] void refuse_to_mix(const Location& copy, const Step& step, std::string_view cause) {
  throw AlreadyExistsError(formatted("{} {}, such as {}. Copy into a new directory", copy.quoted(),
                                     cause, step.to_string()));
}

void check_is_same_run(const History& original, std::span<const Step* const> steps,
                       const History& found, const Location& copy) {
  const auto is_related = [&](const Step& own) {
    return same_save_in(original, own) != nullptr ||
           std::ranges::any_of(original.entries(), [&](const Step& it) {
             return it.record.directory_hash == own.record.directory_hash;
           });
  };
  if (found.latest() != nullptr && std::ranges::none_of(found.entries(), is_related))
    refuse_to_mix(copy, *found.latest(), "holds the steps of another run");
  for (const Step& own : found.entries()) {
    if (!own.counts() || same_save_in(original, own) != nullptr) continue;
    for (const Step* step : steps) {
      if (step->counts() && same_save_in(found, *step) == nullptr &&
          step->record.directory_hash != own.record.directory_hash &&
          step->record.sequence <= own.record.sequence)
        refuse_to_mix(copy, own, "has gone on by itself, with steps of its own");
    }
  }
}

}  // namespace

bool supersedes(const Summary& step, const Summary& earlier) {
  return step.record && earlier.record && step.record->step <= earlier.record->step &&
         step.record->sequence > earlier.record->sequence;
}

void follow_lineage(const History& original, std::span<const Step* const> steps,
                    const Location& copy) {
  const History found = History::scan(copy);
  check_is_same_run(original, steps, found, copy);
  RunRecord record = found.record();
  const auto note = [&](const Step& step, bool is_superseded) {
    const RunRecord::Superseded* listed = original.record().find(step);
    if (is_superseded) {
      record.superseded[step.name] =
          listed != nullptr ? *listed : RunRecord::Superseded{step.summary.identity()};
    } else if (record.find(step) != nullptr) {
      record.superseded.erase(step.name);
    }
  };
  for (const Step* step : steps) {
    if (step->superseded && same_save_in(found, *step) == nullptr) note(*step, true);
  }
  const bool has_gone_on = found.latest() != nullptr && original.latest() != nullptr &&
                           found.latest()->record.sequence > original.latest()->record.sequence &&
                           same_save_in(original, *found.latest()) == nullptr;
  for (const Step& own : found.entries()) {
    const Step* same = same_save_in(original, own);
    const auto is_overtaken_by = [&](const Step& it) {
      return it.counts() && it.position <= own.position && supersedes(it.summary, own.summary);
    };
    if (same != nullptr && !has_gone_on) {
      note(own, same->superseded);
    } else if (own.superseded ||
               (same == nullptr && std::ranges::any_of(original.entries(), is_overtaken_by))) {
      note(own, true);
    }
  }
  if (record.superseded == found.record().superseded &&
      (record.is_stored || !has_released_rollbacks(original.entries())))
    return;
  make_directories(copy);
  write_run_record(copy, std::move(record));
}

}  // namespace torchcairn
