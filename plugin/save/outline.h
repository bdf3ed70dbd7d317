// A live state has an outline, on which the plan of its save depends, and contents, on which it
// does not: the bytes of its tensors, and its plain values.
#pragma once

#include <mutex>

#include "save/offer.h"
#include "save/save_plan.h"
#include "save/save_request.h"

namespace torchcairn {

bool is_plain_value(const Vertex& vertex);

// In the order of their vertices.
Value::List plain_values_of(const LiveState& state);

// A hash of the outline, and of the options that shape a plan.
std::string outline_of(const LiveState& state, const SaveRequest& request, int world_size);

// Most saves have the outline of an earlier one. Then the ranks need no graph, send only their
// plain values, and all follow that save's plan. What they remember holds no tensor, and no
// address.
struct KnownPlan {
  std::string outline;
  std::optional<KeyIndex> keys{};
  // These two are what a sketch does not tell: how many plain values its graph has, where an
  // exclusion may repeat some, and NameCheck's report on the exclusions.
  std::optional<size_t> value_count{};
  Value names{};
  Orders orders{};                  // With the id of the save that it was made for.
  std::optional<SavePlan> whole{};  // On rank 0, if it can be repeated.
};

// The plans of one rank's last few saves. Thread-safe.
class KnownPlans {
 public:
  // The plan is the caller's alone until it is kept again. Null if none has that outline.
  std::unique_ptr<KnownPlan> take(const std::string& outline);
  // Call it once the save has succeeded.
  void keep(std::unique_ptr<KnownPlan> plan);

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<KnownPlan>> plans_;
};

// A rank's message that proposes to repeat a plan. None if `plan` has never been used.
Value propose_repeat(const KnownPlan& plan, const OfferedState& state);

// Rank 0's check of the proposals.
class Repetition {
 public:
  // In order of rank. It hands the values to `own`, which is rank 0's plan.
  void add(KnownPlan& own, int rank, const Value& proposal);
  // Whether all ranks know this plan.
  bool is_possible() const { return is_possible_; }

 private:
  bool is_possible_ = true;
};

}  // namespace torchcairn
