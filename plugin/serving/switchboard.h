#pragma once

#include <array>
#include <condition_variable>
#include <mutex>
#include <optional>

namespace torchcairn {

// Which of a model's two copies takes new requests, and how many requests each still has. No
// request ever waits for another, or for a copy to be filled. Thread-safe.
class Switchboard {
 public:
  struct Serving {
    size_t copy = 0;
    int64_t step = 0;
  };

  // Nothing before the first switch. Otherwise release() has to follow.
  std::optional<Serving> acquire();
  void release(size_t copy);

  std::optional<int64_t> step() const;
  // Says whether it is at `step` or beyond within `seconds`. Throws CancelledError.
  bool wait_for_step(int64_t step, double seconds) const;

  // The copy that takes no new requests, once it has none left. Nothing if that takes more than
  // `seconds`. Throws CancelledError.
  std::optional<size_t> wait_for_spare(double seconds) const;
  void switch_to(Serving serving);

 private:
  bool wait(std::unique_lock<std::mutex>& lock, double seconds, const auto& is_ready) const;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::optional<Serving> serving_;
  std::array<int64_t, 2> requests_{};
};

}  // namespace torchcairn
