// One checkpoint of a run, as its name and its manifest describe it.
#pragma once

#include "format/summary.h"
#include "run/naming.h"
#include "torchcairn/errors.h"

namespace torchcairn {

enum class Standing : uint8_t {
  kAbsent,
  kUnfinished,  // Under way, interrupted or half removed.
  kForeign,     // Another program's checkpoint.
  kCommitted,   // There is a manifest, which may be damaged.
};

std::string_view standing_name(Standing standing);
// `marker` is the file that the other program writes last. Without one, any file will do.
Standing standing_of(const Location& path, const std::string& marker);

struct Step {
  std::string name;  // In the run's directory, or in its folder on a node.
  Position position{};
  Standing standing = Standing::kCommitted;
  bool is_on_nodes = false;
  bool is_file = false;   // A torch.save file of ours, whose summary stands for a manifest.
  bool readable = false;  // The manifest is sound, and has given the summary and the record.
  Summary summary{};
  StepRecord record{};
  // Why the manifest could not be read, if another try may succeed. Damage is not a failure.
  std::optional<CheckpointError> failure{};

  bool is_numbered = true;  // The name or the manifest says which step it is.
  bool superseded = false;  // A rollback has left it behind.
  bool diverged = false;    // The parameters have more NaN or infinity than an earlier step's.
  bool is_alone = false;    // A listing has shown that no other save has files beside it.
  bool was_read = false;    // By the last look at the run, which takes others from memory.

  // "120/<save id>". A copy of a checkpoint under another name is another commit.
  std::string commit_name() const { return name + "/" + summary.identity(); }
  // Whether the step counts for latest and best.
  bool counts() const { return (readable || standing == Standing::kForeign) && !superseded; }
  // Nothing if it is missing or NaN.
  std::optional<double> metric(const std::string& metric) const;
  // "step 120", or "step 120 on the nodes".
  std::string to_string() const;

  // For the other ranks: where it is, and its failure.
  Value to_value() const;
  static Step of_value(const Value& value);
};

// Says which key of a diverged step is not finite.
std::string divergence_text(const Step& step, const Location& run);

// What is at `name` in the run's directory. It throws only CancelledError.
Step read_step(const Location& run, const std::string& name, const Naming& naming);

// Removes the manifest first, so that a crash leaves nothing that passes for a checkpoint. Of a
// link it removes only the link. What torchcairn did not write stays, unless `everything` is set.
void remove_checkpoint(const Location& path, bool everything);

// Calls `use` for one step after the other until it returns true, and passes over damage with a
// warning. Returns that step, or null. If none has served and some were damaged, it throws
// CorruptionError, which ends in `advice`.
const Step* first_sound(const Location& run, std::span<const Step> steps,
                        const std::function<bool(const Step&)>& use, std::string_view advice = "");

}  // namespace torchcairn
