#include "checkpoint/save.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

#include "base/log.h"
#include "base/process_local.h"
#include "base/text.h"

namespace torchcairn {

// The saves of one rank. There is a lane for each, because ranks can be threads of one process.
struct Lane {
  // Waits for the background save. The caller holds `mutex`.
  void drain() {
    if (!last) return;
    last->task_->join();
    const std::shared_ptr<BackgroundSave> ended = std::exchange(last, nullptr);
    if (ended->heard_) return;
    try {
      ended->wait();
    } catch (const CheckpointError& error) {
      throw_error(error.kind(), cat("an earlier background save failed: ", error.message()));
    }
  }

  // The earlier failure becomes this rank's first word in the new save, so all ranks hear of it.
  std::shared_ptr<SaveJob> plan(SaveRequest request) {
    request.describe = [this, describe = std::move(request.describe)] {
      drain();
      return describe();
    };
    auto job = std::make_shared<SaveJob>(std::move(request));
    job->plan();
    return job;
  }

  std::mutex mutex;
  std::shared_ptr<BackgroundSave> last;
  Scratch snapshot_buffer;
};

namespace {

struct Lanes {
  std::mutex mutex;
  std::map<int, Lane> by_rank;
};

Lane& lane_of(const SaveRequest& request) {
  auto& lanes = process_local<Lanes>();
  const std::scoped_lock lock(lanes.mutex);
  return lanes.by_rank[request.options.group ? request.options.group->rank() : 0];
}

std::vector<Lane*> all_lanes() {
  auto& lanes = process_local<Lanes>();
  const std::scoped_lock lock(lanes.mutex);
  std::vector<Lane*> found;
  for (auto& [rank, lane] : lanes.by_rank) found.push_back(&lane);
  return found;
}

void finish_at_exit() {
  try {
    finish_background_saves();
  } catch (const std::exception& error) {
    log_warning(error.what());
  }
}

// exit() destroys the main thread's thread-locals before any static object. An atexit handler comes
// too late for the statics of a library that was loaded after it, such as the remote driver's.
struct FinishBeforeStatics {
  ~FinishBeforeStatics() { finish_at_exit(); }
};

[[maybe_unused]] const bool kFinishesBeforeStatics = [] {
  if (syscall(SYS_gettid) != getpid()) return false;
  thread_local const FinishBeforeStatics finisher;
  return true;
}();

}  // namespace

void save_now(SaveRequest request) {
  Lane& lane = lane_of(request);
  const std::scoped_lock lock(lane.mutex);
  lane.plan(std::move(request))->write();
}

std::shared_ptr<BackgroundSave> save_in_background(SaveRequest request) {
  [[maybe_unused]] static const int registered = std::atexit(finish_at_exit);
  Lane& lane = lane_of(request);
  const std::scoped_lock lock(lane.mutex);
  const bool overlap = request.options.overlap;
  std::shared_ptr<SaveJob> job = lane.plan(std::move(request));
  job->start_snapshot(lane.snapshot_buffer);

  auto save = std::make_shared<BackgroundSave>();
  if (overlap) {
    save->copying_ = Task::start([job] { job->copy_steady(); });
  } else {
    job->copy_steady();
  }
  save->task_ = Task::start([job = std::move(job), copying = save->copying_] {
    if (copying) copying->join();
    job->write();
  });
  lane.last = save;
  return save;
}

void BackgroundSave::wait() {
  task_->join();
  heard_ = true;
  task_->get();
}

void BackgroundSave::wait_for_snapshot() const {
  if (copying_) copying_->join();
}

void finish_background_saves() {
  for (Lane* lane : all_lanes()) {
    const std::scoped_lock lock(lane->mutex);
    lane->drain();
  }
}

}  // namespace torchcairn
