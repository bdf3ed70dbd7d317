#include "checkpoint/save.h"

#include <map>

#include "base/call_lock.h"
#include "base/process_local.h"
#include "checkpoint/save_stages.h"
#include "checkpoint/snapshot_memory.h"

namespace torchcairn {
namespace {

int rank_of(const SaveRequest& request) {
  return request.options.group ? request.options.group->rank() : 0;
}

// Held until a save has ended or has gone to the background.
CallLock& turn_of(int rank) {
  struct Turns {
    std::mutex mutex;
    std::map<int, CallLock> by_rank;
  };
  auto& turns = process_local<Turns>();
  const std::scoped_lock lock(turns.mutex);
  return turns.by_rank.try_emplace(rank, "saving").first->second;
}

// An earlier failure becomes this rank's first word in the new save, so all ranks hear of it.
PlannedSave plan_in_turn(SaveRequest request) {
  request.describe = [rank = rank_of(request), describe = std::move(request.describe)] {
    finish_saves_before(rank);
    return describe();
  };
  return plan_save(std::move(request));
}

}  // namespace

void save_now(SaveRequest request) {
  const std::scoped_lock turn(turn_of(rank_of(request)));
  write_and_commit(plan_in_turn(std::move(request)));
}

std::shared_ptr<BackgroundSave> save_in_background(SaveRequest request) {
  const int rank = rank_of(request);
  const bool overlap = request.options.overlap;
  const std::scoped_lock turn(turn_of(rank));
  PlannedSave planned = plan_in_turn(std::move(request));
  std::shared_ptr<SnapshotMemory> memory = borrow_snapshot_memory();
  auto save = std::make_shared<CopiedSave>(std::move(planned), *memory);

  std::shared_ptr<Task> copying;
  if (overlap) {
    copying = Task::start([save, memory] { save->copy_steady(); });
  } else {
    save->copy_steady();
  }
  return BackgroundSave::start(rank, copying, [save = std::move(save), memory = std::move(memory)] {
    write_and_commit(std::move(*save));
  });
}

}  // namespace torchcairn
