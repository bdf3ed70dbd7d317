// A manifest's first section, which is all that listing a run needs.
#pragma once

#include "torchcairn/info.h"

namespace torchcairn {

// Present in the checkpoints that a Manager made.
struct StepRecord {
  int64_t step = 0;       // For a recovery checkpoint, the last finished one.
  uint64_t sequence = 0;  // Counts the run's commits.
  std::optional<int64_t> resumed_from{};
  Metrics metrics{};
  std::string metric{};  // What the run ranks its steps by; or empty.
  bool maximize = false;
  std::optional<double> best_metric{};  // Of the run up to here.
  std::optional<Recovery> recovery{};
  std::vector<uint64_t> superseded{};      // Sequences that a rollback left behind.
  std::map<std::string, int64_t> loops{};  // Finished rounds of each self-resuming loop.
  std::string active_loop{};
  // The first release wrote none of these four, and `superseded` counts only in its records.
  std::string directory_hash{};            // Of the path of the run that it was committed to.
  std::vector<std::string> rolled_back{};  // Commits, as "<directory>/<save id>".
  std::vector<std::string> reinstated{};   // Those that count again after a rollback.
  std::vector<std::string> expired{};      // Those that are pruned after this commit.
};

struct Summary {
  std::string save_id;
  double time = 0;  // Seconds since 1970.
  uint64_t tensor_count = 0;
  uint64_t tensor_bytes = 0;
  int world_size = 1;
  std::string producer;
  Value metadata;
  std::optional<std::string> inference;  // The key of the weights to use for inference.
  std::optional<StepRecord> record;
  bool exposes_files = false;  // See format/exposure.h.
};

}  // namespace torchcairn
