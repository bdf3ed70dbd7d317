#include "training/unsaved_step.h"

#include <unistd.h>

#include "graph/keys.h"

namespace torchcairn {

UnsavedStep::UnsavedStep(StepRecord record) : record_(std::move(record)), process_(getpid()) {}

std::optional<UnsavedStep> UnsavedStep::note(StepRecord record, StateWatch& watch) {
  if (Failure::of([&] { watch.mark(); })) return std::nullopt;
  return UnsavedStep(std::move(record));
}

UnsavedStep::Obstacle UnsavedStep::first_obstacle(GroupOperation& meeting, const Obstacle& own) {
  Value first;
  const auto agreed = meeting.exchange<Value, Value>(
      Round::kLast,
      {.offer = [&] { return own ? Value(*own) : Value(); },
       .take = [&](int, const Value& offered) { first = first.is_none() ? offered : first; },
       .decide = [&] { return first; }});
  return agreed.is_none() ? std::nullopt : Obstacle(agreed.as_string());
}

bool UnsavedStep::is_of_this_process() const { return process_ == getpid(); }

void UnsavedStep::check(const std::function<LiveState()>& describe, StateWatch& watch) {
  std::optional<std::string> changed;
  const auto failure = Failure::of([&] { changed = watch.changed_key(describe()); });
  obstacle_ = failure ? Obstacle(failure->message()) : std::nullopt;
  if (changed) obstacle_ = key_text(*changed) + " has changed since";
}

}  // namespace torchcairn
