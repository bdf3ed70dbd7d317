#include "interop/runs/mirror.h"

#include <algorithm>

#include "base/text.h"
#include "format/hash.h"

namespace torchcairn {
namespace {

const Step* same_save_in(const History& history, const Step& step) {
  const auto found = std::ranges::find(history.entries(), step.commit_name(), &Step::commit_name);
  return found == history.entries().end() ? nullptr : &*found;
}

// Within one run a later commit has a higher sequence, and goes back only after a restore.
bool is_of_new_run(const Step& step, const Step& earlier) {
  if (!step.summary.record || !earlier.summary.record || step.summary.time <= earlier.summary.time)
    return false;
  return step.record.sequence <= earlier.record.sequence ||
         (step.position < earlier.position && !step.record.resumed_from);
}

[[noreturn]] void refuse_to_mix(const Location& copy, const Step& step, std::string_view cause) {
  throw AlreadyExistsError(formatted("{} {}, such as {}. Copy into a new directory", copy.quoted(),
                                     cause, quote(step.name)));
}

}  // namespace

bool is_copy_from(const Summary& checkpoint, const Location& original) {
  return checkpoint.copied_from == hash_of(original.path());
}

bool supersedes(const Summary& step, const Summary& earlier) {
  return step.record && earlier.record && step.record->step <= earlier.record->step &&
         step.record->sequence > earlier.record->sequence;
}

Mirror::Mirror(Location run, History history, const std::set<std::string>& names, Location copy)
    : run_(std::move(run)),
      original_(std::move(history)),
      copy_(std::move(copy)),
      found_(History::scan(copy_)) {
  std::ranges::copy_if(original_.entries(), std::back_inserter(steps_),
                       [&](const Step& it) { return names.contains(it.name); });
  check_is_same_run();
}

void Mirror::check_is_same_run() const {
  const auto is_related = [&](const Step& own) {
    const std::string& home = own.record.directory_hash;
    return same_save_in(original_, own) != nullptr || is_copy_from(own.summary, run_ / own.name) ||
           std::ranges::any_of(original_.entries(), [&](const Step& it) {
             return (!home.empty() && it.record.directory_hash == home) ||
                    is_copy_from(it.summary, copy_ / it.name);
           });
  };
  if (has_begun() && std::ranges::none_of(found_.entries(), is_related))
    refuse_to_mix(copy_, *found_.latest(), "holds the steps of another run");
  const auto has_begun_anew = [&](const Step& it) { return is_of_new_run(it, *found_.latest()); };
  if (has_begun() && original_.naming().is_own() &&
      is_copy_from(found_.latest()->summary, run_ / found_.latest()->name) &&
      std::ranges::any_of(steps_, has_begun_anew))
    refuse_to_mix(copy_, *found_.latest(), "holds the steps of an earlier run of the same path");
  for (const Step& own : found_.entries()) {
    if (!own.counts() || !own.readable || same_save_in(original_, own) != nullptr ||
        is_copy_from(own.summary, run_ / own.name))
      continue;
    // A trainer's steps have no sequence, so their times tell.
    const auto is_rival = [&](const Step& it) {
      const bool is_no_later =
          it.summary.record ? it.record.sequence <= own.record.sequence
                            : it.position <= own.position && it.summary.time <= own.summary.time;
      return it.counts() && it.readable && same_save_in(found_, it) == nullptr && is_no_later;
    };
    if (std::ranges::any_of(steps_, is_rival))
      refuse_to_mix(copy_, own, "has gone on by itself, with steps of its own");
  }
}

// For a step of the copy that the original no longer has.
bool Mirror::is_abandoned(const Step& own) const {
  return std::ranges::any_of(original_.entries(), [&](const Step& it) {
    const std::optional<int64_t>& from = it.record.resumed_from;
    const bool has_passed_it_by = from && from != own.record.resumed_from &&
                                  *from < own.position.step &&
                                  it.record.sequence > own.record.sequence;
    return it.counts() && (has_passed_it_by ||
                           (it.position <= own.position && supersedes(it.summary, own.summary)));
  });
}

void Mirror::follow_rollbacks() const {
  if (!original_.naming().is_own()) return;
  RunRecord record = found_.record();
  const auto note = [&](const Step& step, bool is_superseded) {
    const RunRecord::Superseded* listed = original_.record().find(step);
    if (is_superseded) {
      record.superseded[step.name] =
          listed != nullptr ? *listed : RunRecord::Superseded{step.summary.identity()};
    } else if (record.find(step) != nullptr) {
      record.superseded.erase(step.name);
    }
  };
  for (const Step& step : steps_) {
    if (step.superseded && same_save_in(found_, step) == nullptr) note(step, true);
  }
  const Step* latest = found_.latest();
  const bool has_gone_on = latest != nullptr && original_.latest() != nullptr &&
                           latest->record.sequence > original_.latest()->record.sequence &&
                           same_save_in(original_, *latest) == nullptr;
  for (const Step& own : found_.entries()) {
    const Step* same = same_save_in(original_, own);
    if (same != nullptr && !has_gone_on) {
      note(own, same->superseded);
    } else if (own.superseded || (same == nullptr && is_abandoned(own))) {
      note(own, true);
    }
  }
  if (record.superseded == found_.record().superseded &&
      (record.is_stored || !has_released_rollbacks(original_.entries())))
    return;
  make_directories(copy_);
  write_run_record(copy_, std::move(record));
}

}  // namespace torchcairn
