#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace torchcairn {

inline double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

class Stopwatch {
 public:
  double seconds() const { return seconds_until({}); }
  double seconds_until(const Stopwatch& later) const {
    return std::chrono::duration<double>(later.start_ - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// For a loop that waits and looks at it often. It leaves out the time in which this process did not
// run, so a job that a scheduler suspends and continues does not blame its peers.
class WaitingTime {
 public:
  double seconds() {
    constexpr double kLongestTurn = 2;
    seconds_ += std::min(std::exchange(turn_, {}).seconds(), kLongestTurn);
    return seconds_;
  }

 private:
  Stopwatch turn_;
  double seconds_ = 0;
};

}  // namespace torchcairn
