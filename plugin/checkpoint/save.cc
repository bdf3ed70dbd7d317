#include "checkpoint/save.h"

#include <map>

#include "base/call_lock.h"
#include "base/process_local.h"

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

// Goes back to the process when it is dropped, so saves that follow each other share one.
std::shared_ptr<Scratch> borrow_snapshot_buffer() {
  struct Spare {
    std::mutex mutex;
    std::vector<Scratch> buffers;
  };
  Spare& spare = process_local<Spare>();
  const std::shared_ptr<Scratch> buffer(new Scratch(), [&spare](Scratch* used) {
    const std::unique_ptr<Scratch> owned(used);
    const std::scoped_lock lock(spare.mutex);
    spare.buffers.push_back(std::move(*used));
  });
  if (const std::scoped_lock lock(spare.mutex); !spare.buffers.empty()) {
    *buffer = std::move(spare.buffers.back());
    spare.buffers.pop_back();
  }
  return buffer;
}

// An earlier failure becomes this rank's first word in the new save, so all ranks hear of it.
std::shared_ptr<SaveJob> plan_in_turn(SaveRequest request) {
  request.describe = [rank = rank_of(request), describe = std::move(request.describe)] {
    finish_saves_before(rank);
    return describe();
  };
  auto job = std::make_shared<SaveJob>(std::move(request));
  job->plan();
  return job;
}

}  // namespace

void save_now(SaveRequest request) {
  const std::scoped_lock turn(turn_of(rank_of(request)));
  plan_in_turn(std::move(request))->write();
}

std::shared_ptr<BackgroundSave> save_in_background(SaveRequest request) {
  const int rank = rank_of(request);
  const bool overlap = request.options.overlap;
  const std::scoped_lock turn(turn_of(rank));
  std::shared_ptr<SaveJob> job = plan_in_turn(std::move(request));
  std::shared_ptr<Scratch> buffer = borrow_snapshot_buffer();
  job->start_snapshot(*buffer);

  std::shared_ptr<Task> copying;
  if (overlap) {
    copying = Task::start([job, buffer] { job->copy_steady(); });
  } else {
    job->copy_steady();
  }
  return BackgroundSave::start(
      rank, copying, [job = std::move(job), buffer = std::move(buffer)] { job->write(); });
}

}  // namespace torchcairn
