// How a rank shows that it is alive and getting on, and how another reads that.
#pragma once

#include <mutex>

#include "base/parallel.h"
#include "torchcairn/group.h"

namespace torchcairn {

// The sending side. Thread-safe, but beat() is for one thread.
class Heartbeat {
 public:
  // Gives the key to beat under, or nothing while that is not known.
  using KeyFinder = std::function<std::optional<std::string>(Group&)>;

  // From now on it shows the progress of the current caller.
  void start(KeyFinder find_key);
  // Says whether a key may be left, which one more beat() erases.
  bool stop();

  // Sets the key to "<beats> <progress>". Once stopped, erases it.
  void beat(Group& group);

 private:
  std::mutex mutex_;
  KeyFinder find_key_;
  CallerId caller_ = 0;
  bool has_beaten_ = false;

  uint64_t beats_ = 0;
  std::optional<std::string> written_;
};

// What a waiting rank has heard of another. Times are seconds since it began to wait.
class Vitals {
 public:
  // A rank that is not yet known to have `joined` does so with a beat other than `stale_beat`.
  explicit Vitals(bool joined, std::string stale_beat = "")
      : joined_(joined), beat_(std::move(stale_beat)) {}

  // Says whether the rank has got further.
  bool hear(const std::optional<std::string>& beat, double now);

  bool has_joined() const { return joined_; }
  double silent_for(double now) const { return joined_ ? now - last_beat_ : 0; }
  double stalled_for(double now) const { return now - last_progress_; }

 private:
  bool joined_;
  std::string beat_;
  double last_beat_ = 0;
  double last_progress_ = 0;
};

}  // namespace torchcairn
