#include "engine/device.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace torchcairn {

PendingCopies::~PendingCopies() {
  try {
    wait();
  } catch (const std::exception& error) {
    log_warning(error.what());  // Another failure is on its way to the caller.
  }
}

void PendingCopies::add(Device* device) {
  if (device != nullptr && std::ranges::count(unmarked_, device) == 0) unmarked_.push_back(device);
}

void PendingCopies::seal() {
  for (Device* device : std::exchange(unmarked_, {})) marks_.push_back(device->mark());
}

void PendingCopies::wait() {
  seal();
  for (; !marks_.empty(); marks_.pop_back()) marks_.back()();
}

void PendingCopies::abandon() {
  unmarked_.clear();
  marks_.clear();
}

void PendingCopies::hold_back_caller() const {
  for (Device* device : unmarked_) device->hold_back_caller();
}

}  // namespace torchcairn
