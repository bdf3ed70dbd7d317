// The process's memory for snapshots. Saves that follow each other share it. Thread-safe.
#pragma once

#include "engine/snapshot.h"
#include "live/live_state.h"
#include "torchcairn/options.h"

namespace torchcairn {

// The memory goes back to the process when it is dropped.
std::shared_ptr<SnapshotMemory> borrow_snapshot_memory();

// Pins, in the background, what this rank's snapshot of `state` needs if the ranks share the work
// evenly. A failure is left for the save to meet.
// If it `touches`, a state in host memory gets its pages likewise, since their first use is slow.
void prepare_snapshot_memory(const LiveState& state, const SaveOptions& options, bool touches);
// A snapshot would wait for that.
bool is_snapshot_memory_being_touched();

}  // namespace torchcairn
