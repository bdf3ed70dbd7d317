#include "save/save.h"

#include <map>

#include "base/call_lock.h"
#include "base/process_local.h"
#include "save/save_stages.h"
#include "save/snapshot_memory.h"

namespace torchcairn {
namespace {

// What lives from one save of a rank to the next.
class Saver {
 public:
  static Saver& of(const SaveOptions& options) {
    struct All {
      std::mutex mutex;
      std::map<int, Saver> by_rank;
    };
    const int rank = options.group ? options.group->rank() : 0;
    auto& all = process_local<All>();
    const std::scoped_lock lock(all.mutex);
    return all.by_rank.try_emplace(rank, rank).first->second;
  }

  explicit Saver(int rank) : rank_(rank) {}

  void save(SaveRequest request) {
    const std::scoped_lock turn(turn_);
    write_and_commit(plan(std::move(request)));
  }

  std::shared_ptr<BackgroundSave> start(SaveRequest request) {
    const bool overlap = request.options.overlap;
    const std::shared_ptr<SaveMeter> meter = request.meter;
    const std::scoped_lock turn(turn_);
    PlannedSave planned = plan(std::move(request));
    std::shared_ptr<SnapshotMemory> memory = borrow_snapshot_memory();
    auto save = std::make_shared<CopiedSave>(std::move(planned), *memory);

    std::shared_ptr<Task> copying;
    if (overlap) {
      copying = Task::start([save, memory] { save->copy_steady(); });
    } else {
      save->copy_steady();
    }
    return BackgroundSave::start(rank_, copying, meter,
                                 [save = std::move(save), memory = std::move(memory)] {
                                   write_and_commit(std::move(*save));
                                 });
  }

 private:
  // An earlier failure becomes this rank's first word in the new save, so all ranks hear of it.
  PlannedSave plan(SaveRequest request) {
    request.describe = [rank = rank_, describe = std::move(request.describe)] {
      finish_saves_before(rank);
      return describe();
    };
    return plan_save(std::move(request), plans_);
  }

  int rank_;
  CallLock turn_{"saving"};  // Held until a save has ended or has gone to the background.
  KnownPlans plans_;
};

}  // namespace

void save_now(SaveRequest request) { Saver::of(request.options).save(std::move(request)); }

std::shared_ptr<BackgroundSave> save_in_background(SaveRequest request) {
  return Saver::of(request.options).start(std::move(request));
}

}  // namespace torchcairn
