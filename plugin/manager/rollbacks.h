// Which checkpoints a run has rolled back over. Each record lists them all, by directory and save
// id, so the records that first said so can be pruned, and no other checkpoint is taken for one.
#pragma once

#include <span>

#include "manager/history.h"

namespace torchcairn {

// Sets `superseded` and `contested`. Of the records that name a checkpoint, the latest decides.
void apply_rollbacks(std::span<HistoryEntry> entries);

// For a commit that continues from `parent`, or from nothing: all beyond it stops counting, and it
// counts itself.
void record_rollbacks(const History& history, const std::optional<Position>& parent,
                      StepRecord& record);

}  // namespace torchcairn
