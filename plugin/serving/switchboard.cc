#include "serving/switchboard.h"

#include "base/parallel.h"
#include "base/stopwatch.h"

namespace torchcairn {

bool Switchboard::wait(std::unique_lock<std::mutex>& lock, double seconds,
                       const auto& is_ready) const {
  constexpr double kTurn = 0.05;
  for (const Stopwatch waited; !is_ready(); throw_if_cancelled()) {
    const double left = seconds - waited.seconds();
    if (!(left > 0)) return false;
    changed_.wait_for(lock, std::chrono::duration<double>(std::min(left, kTurn)));
  }
  return true;
}

std::optional<Switchboard::Serving> Switchboard::acquire() {
  const std::scoped_lock lock(mutex_);
  if (serving_) ++requests_.at(serving_->copy);
  return serving_;
}

void Switchboard::release(size_t copy) {
  const std::scoped_lock lock(mutex_);
  if (--requests_.at(copy) == 0 && serving_ && serving_->copy != copy) changed_.notify_all();
}

std::optional<int64_t> Switchboard::step() const {
  const std::scoped_lock lock(mutex_);
  return serving_ ? std::optional(serving_->step) : std::nullopt;
}

bool Switchboard::wait_for_step(int64_t step, double seconds) const {
  std::unique_lock lock(mutex_);
  return wait(lock, seconds, [&] { return serving_ && serving_->step >= step; });
}

std::optional<size_t> Switchboard::wait_for_spare(double seconds) const {
  std::unique_lock lock(mutex_);
  const size_t spare = serving_ ? 1 - serving_->copy : 0;
  const bool is_free = wait(lock, seconds, [&] { return requests_.at(spare) == 0; });
  return is_free ? std::optional(spare) : std::nullopt;
}

void Switchboard::switch_to(Serving serving) {
  {
    const std::scoped_lock lock(mutex_);
    serving_ = serving;
  }
  changed_.notify_all();
}

}  // namespace torchcairn
