#pragma once

#include "checkpoint/source.h"
#include "graph/match.h"

namespace torchcairn {

// Makes an uninitialised array. `model` is the live one that the destination refers to, if any.
using ArrayFactory =
    std::function<std::shared_ptr<Array>(DType, const Shape&, Destination, const Array* model)>;

struct RestoreRequest {
  RestoreOptions options{};
  ArrayFactory make_array{};
  // Whose per-rank state to take when there is no group.
  int rank = 0;
  int world_size = 1;
  // See MatchOptions.
  bool by_name = false;
  std::string within{};
  // Lets an adapter amend the match before anything is checked or read.
  std::function<void(Match&)> review{};
};

// What an adapter needs to finish a restore.
struct Restored : Match {
  std::vector<std::shared_ptr<Array>> arrays;  // Parallel to `reads`.
  std::shared_ptr<Source> source;
};

// Matches, checks, and only then reads. Under a group, what `open` or `describe` throws is raised
// on every rank. A failure after the first target has changed says so.
Restored restore_state(const SourceOpener& open, const std::function<const LiveState&()>& describe,
                       const RestoreRequest& request);

// Runs the adapter's last step, which hands over the deliveries, and shares any failure.
void apply_together(const RestoreOptions& options, const std::function<void()>& apply);

// Corrects `status` by what objects that load their own state have `refused` or cast. A strict
// restore throws MismatchError for any refusal of what it selected.
void amend_status(Status& status, Status refused, const RestoreOptions& options);

// Folds into `status` the outcome of a later restore of what lies under `key`.
void absorb_status(Status& status, std::string_view key, const Status& later);

}  // namespace torchcairn
