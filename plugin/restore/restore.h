// One rank's side of a restore, as stages. Each takes the result of the one before:
//
//   describe, open                    -> OpenedRestore     the live graph and the saved one
//   match            OpenedRestore    -> MatchedRestore    what goes where; nothing has changed
//   fetch                                                  only from the nodes
//   prepare          MatchedRestore   -> PreparedRestore   new tensors made, files checked
//   read             PreparedRestore  -> Restored          tensors filled
//   apply            Restored                              the adapter hands over the deliveries
#pragma once

#include "graph/choice.h"
#include "group/operation.h"
#include "match/match.h"
#include "restore/source.h"

namespace torchcairn {

// Makes an uninitialised array. `model` is the live one that the destination refers to, if any. An
// order that is not empty overrules the model's.
using ArrayFactory = std::function<std::shared_ptr<Array>(DType, const Shape&, Destination,
                                                          const Array* model, const MemoryOrder&)>;

struct RestoreRequest {
  RestoreOptions options{};
  ArrayFactory make_array{};
  // Whose per-rank state to take when there is no group.
  int rank = 0;
  int world_size = 1;
  // See MatchOptions.
  bool by_name = false;
  bool casts_floats = false;
  std::string within{};
  bool allows_unused = false;                     // Even if it is strict.
  std::vector<std::string> checked_exclusions{};  // Exclusions that need name no key now.
  // Lets an adapter amend the match before anything is checked or read.
  std::function<void(Match&)> review{};
  // Throws to refuse a restore that is not strict, once the ranks agree on what is unused.
  std::function<void(Source&, const KeyChoice&, const Status&)> check{};
  KeyFunctions functions{};  // Applied beside the prefixes in `options`.
  bool has_patterns = false;
  // For a checkpoint whose files are on several machines: rounds that bring each rank what it
  // needs.
  std::function<void(GroupOperation&, const std::function<ReadPlan()>& needs)> fetch{};

  KeyChoice keys() const {
    return {options.select, options.exclude, options.rename, functions, has_patterns};
  }
  void set_keys(KeyChoice keys);
  // Whether a restore may end with this status.
  bool accepts(const Status& status) const;
};

// What an adapter needs to finish a restore.
struct Restored : Match {
  std::vector<std::shared_ptr<Array>> arrays;  // Parallel to `reads`.
  std::shared_ptr<Source> source;
  std::optional<KeyChoice> keys{};  // What the request's functions have come to, if it had any.
};

// Matches, checks, and only then reads. Under a group, what `open` or `describe` throws is raised
// on every rank. A failure after the first target has changed says so.
Restored restore_state(const SourceOpener& open, const std::function<const LiveState&()>& describe,
                       const RestoreRequest& request);

// Runs the adapter's last step, which hands over the deliveries, and shares any failure.
void apply_together(const RestoreOptions& options, const std::function<void()>& apply);

// The advice for a failure after the first target has changed.
constexpr std::string_view kPartlyWritten =
    "The live state is partly written: restore it again before using it";

// A status for the message of a restore that it has stopped, before anything was restored.
std::string mismatch_table(Status status);

// The message for a delivery whose live object has failed with `cause`.
std::string refusal_text(std::string_view key, std::string_view cause);

}  // namespace torchcairn
