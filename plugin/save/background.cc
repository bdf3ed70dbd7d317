#include "save/background.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

#include "base/log.h"
#include "base/process_local.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {

// Holds a save until it has ended well or its failure has been heard, and a chore until it has
// ended.
class Backlog {
 public:
  static Backlog& of_process() {
    [[maybe_unused]] static const int registered = std::atexit([] { finish_for_exit(); });
    return process_local<Backlog>();
  }

  void add(std::shared_ptr<BackgroundSave> save) { add_to(saves_, std::move(save)); }
  void add(std::shared_ptr<Task> chore) { add_to(chores_, std::move(chore)); }

  // Without a rank, of all saves.
  void finish_saves(std::optional<int> rank) {
    for (const std::shared_ptr<BackgroundSave>& save : copy_of(saves_)) {
      if (rank && save->rank_ != rank && save->caller_ != current_caller()) continue;
      const std::optional<CheckpointError> failure = failure_of(*save);
      if (!failure || save->adopted_ || save->is_reported_.exchange(true)) continue;
      throw_error(failure->kind(),
                  formatted("an earlier background save failed: {}", failure->message()));
    }
  }

  bool has_running(int rank) {
    return std::ranges::any_of(copy_of(saves_), [&](const std::shared_ptr<BackgroundSave>& save) {
      return save->rank_ == rank && !save->wait_for(0);
    });
  }

  void finish_snapshots() {
    for (const std::shared_ptr<BackgroundSave>& save : copy_of(saves_)) save->wait_for_snapshot();
  }

  void finish_chores() {
    for (const std::shared_ptr<Task>& chore : copy_of(chores_)) chore->join();
  }

  void log_lost(std::string_view failure) {
    log_warning(formatted("the last background save failed: {}", failure));
    has_logged_failure_ = true;
    forbid_success(EXIT_FAILURE);
  }

  // Not sooner: exit() runs the newest handler first, even one that is added while it is under way,
  // as when a static manager is destroyed.
  void forbid_success(int code) {
    if (exit_code_.exchange(code) == 0) on_exit(fail_exit, nullptr);
  }

  bool log_unreported_failures() {
    for (const std::shared_ptr<BackgroundSave>& save : copy_of(saves_)) {
      const std::optional<CheckpointError> failure = failure_of(*save);
      if (!failure || save->is_reported_ || save->logged_at_exit_.exchange(true)) continue;
      log_lost(failure->message());
    }
    return has_logged_failure_;
  }

  static std::optional<CheckpointError> failure_of(const BackgroundSave& save) {
    save.join();
    try {
      save.task_->get();
      return std::nullopt;
    } catch (const CheckpointError& error) {
      return error;
    } catch (const std::exception& error) {
      return CheckpointError(error.what());
    }
  }

 private:
  // A forked child inherits this handler, but not the loss. glibc lets a handler call exit() again,
  // and goes on with the handlers that are left.
  static void fail_exit(int status, void* /*unused*/) {
    const bool would_succeed = static_cast<uint8_t>(status) == 0;
    const int code = process_local<Backlog>().exit_code_;
    if (would_succeed && code != 0) std::exit(code);  // NOLINT(*-mt-unsafe)
  }

  template <typename Item>
  void add_to(std::vector<Item>& items, Item item) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(saves_, [](const std::shared_ptr<BackgroundSave>& save) {
      return save->wait_for(0) && (save->is_reported_ || !failure_of(*save));
    });
    std::erase_if(chores_, [](const std::shared_ptr<Task>& chore) { return chore->wait_for(0); });
    items.push_back(std::move(item));
  }

  template <typename Items>
  Items copy_of(const Items& items) {
    const std::scoped_lock lock(mutex_);
    return items;
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<BackgroundSave>> saves_;
  std::vector<std::shared_ptr<Task>> chores_;
  std::atomic<bool> has_logged_failure_ = false;
  std::atomic<int> exit_code_ = 0;
};

namespace {

// exit() destroys the main thread's thread-locals before any static object. An atexit handler comes
// too late for the statics of a library that was loaded after it, such as the remote driver's.
struct FinishBeforeStatics {
  ~FinishBeforeStatics() { finish_for_exit(); }
};

[[maybe_unused]] const bool kFinishesBeforeStatics = [] {
  if (syscall(SYS_gettid) != getpid()) return false;
  thread_local const FinishBeforeStatics finisher;
  return true;
}();

}  // namespace

std::shared_ptr<BackgroundSave> BackgroundSave::start(int rank, std::shared_ptr<Task> copying,
                                                      std::shared_ptr<SaveMeter> meter,
                                                      std::function<void()> write) {
  auto save = std::make_shared<BackgroundSave>();
  save->rank_ = rank;
  save->copying_ = copying;
  save->meter_ = std::move(meter);
  save->task_ = Task::start([copying = std::move(copying), write = std::move(write)] {
    if (copying) copying->join();
    write();
  });
  Backlog::of_process().add(save);
  return save;
}

std::shared_ptr<BackgroundSave> BackgroundSave::after(std::shared_ptr<BackgroundSave> save,
                                                      std::function<void()> work) {
  const int rank = save->rank_;
  std::shared_ptr<SaveMeter> meter = save->meter_;
  return start(rank, nullptr, std::move(meter), [save = std::move(save), work = std::move(work)] {
    if (!Backlog::failure_of(*save)) work();
  });
}

void BackgroundSave::wait() {
  task_->join();
  is_reported_ = true;
  task_->get();
}

bool BackgroundSave::succeeds() const {
  join();
  try {
    task_->get();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void BackgroundSave::wait_for_snapshot() const {
  if (!copying_) return;
  const Stopwatch waiting;
  copying_->join();
  meter_->note_wait(waiting.seconds());
}

std::shared_ptr<Task> start_chore(std::function<void()> work) {
  std::shared_ptr<Task> chore = Task::start(std::move(work));
  Backlog::of_process().add(chore);
  return chore;
}

void finish_saves_before(int rank) { process_local<Backlog>().finish_saves(rank); }

bool has_saves_under_way(int rank) { return process_local<Backlog>().has_running(rank); }

void finish_background_saves() {
  process_local<Backlog>().finish_saves(std::nullopt);
  process_local<Backlog>().finish_chores();
}

void finish_snapshots() { process_local<Backlog>().finish_snapshots(); }

void log_lost_save(std::string_view failure) { process_local<Backlog>().log_lost(failure); }

void forbid_successful_exit(int code) { process_local<Backlog>().forbid_success(code); }

bool finish_for_exit() {
  const bool has_failed = process_local<Backlog>().log_unreported_failures();
  process_local<Backlog>().finish_chores();
  return has_failed;
}

}  // namespace torchcairn
