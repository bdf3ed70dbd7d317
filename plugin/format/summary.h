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
  std::map<std::string, int64_t> loops{};  // Finished rounds of each self-resuming loop.
  std::string active_loop{};
  std::string directory_hash{};  // Of the path of the run that it was committed to. Not in 0.1.0.
  bool diverged_before_first_step = false;  // So no earlier step is there to show it.
  // On the nodes: what a library calls the step in the main directory, and whether it is a file.
  std::string name{};
  bool is_file = false;
  // Rollbacks as earlier releases recorded them: see run/lineage.h.
  std::vector<uint64_t> superseded{};
  std::vector<std::string> rolled_back{};
  std::vector<std::string> reinstated{};
};

// The elements of parameters that are NaN or infinite.
struct NonFinite {
  uint64_t count = 0;
  std::string key{};  // A tensor that has some, and NaN if any has. A mask has only infinities.
  bool has_nan = false;

  void add_to(std::optional<NonFinite>& total) const {
    if (!total) total.emplace();
    if (count > 0 && (total->count == 0 || (has_nan && !total->has_nan))) total->key = key;
    total->has_nan |= has_nan;
    total->count += count;
  }
};

// How a step differs from the one that was saved before it, which is its base.
struct DeltaSummary {
  std::string base_name{};   // Beside the step's own directory. Empty on the nodes.
  std::string base_id{};     // The base's identity().
  bool is_needed = false;    // Otherwise the step is an anchor: whole, with a delta for followers.
  uint64_t elements = 0;     // Of the pieces that were compared,
  uint64_t changed = 0;      // and how many of those differ.
  uint64_t whole_bytes = 0;  // What those pieces take when they are whole,
  uint64_t delta_bytes = 0;  // and what they take as differences.

  double share_changed() const {
    return elements == 0 ? 0 : static_cast<double>(changed) / static_cast<double>(elements);
  }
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
  bool exposes_files = false;           // See format/exposure.h.
  std::optional<NonFinite> non_finite;  // Nothing unless parameters were searched.
  uint64_t revision = 0;  // Zero unless it was committed to an object store. See format/receipts.h.
  std::string first_id;   // The save that it is a copy or a trimmed form of, if any.
  std::string copied_from;           // The hash of the path that it was last copied from, if any.
  std::vector<std::string> trimmed;  // The keys that have been taken out of it.
  std::optional<DeltaSummary> delta;

  bool needs_base() const { return delta && delta->is_needed; }
  uint64_t stored_bytes() const {
    return tensor_bytes + (delta ? delta->delta_bytes : 0) -
           (needs_base() ? delta->whole_bytes : 0);
  }
  // What a run knows the save by, wherever it is copied.
  const std::string& identity() const { return first_id.empty() ? save_id : first_id; }
};

}  // namespace torchcairn
