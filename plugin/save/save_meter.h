#pragma once

#include <mutex>
#include <optional>

#include "base/stopwatch.h"

namespace torchcairn {

// The bytes of data files, of all ranks together.
struct Traffic {
  uint64_t written = 0;
  uint64_t shared = 0;  // Taken over from an earlier step.
};

// What becomes known of a save's cost once its caller has gone on. Thread-safe.
class SaveMeter {
 public:
  struct Reading {
    double seconds_waited = 0;  // For an overlapped copy.
    std::optional<Stopwatch> since_commit{};
    Traffic traffic{};
  };

  void note_wait(double seconds) {
    const std::scoped_lock lock(mutex_);
    reading_.seconds_waited += seconds;
  }
  void note_commit(Traffic traffic) {
    const std::scoped_lock lock(mutex_);
    reading_.since_commit.emplace();
    reading_.traffic = traffic;
  }
  Reading read() const {
    const std::scoped_lock lock(mutex_);
    return reading_;
  }

 private:
  mutable std::mutex mutex_;
  Reading reading_;
};

}  // namespace torchcairn
