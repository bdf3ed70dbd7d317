#include "engine/held_files.h"

#include <sys/resource.h>

#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

size_t share_of_descriptors() {
  constexpr rlim_t kMost = 256;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min(limit.rlim_cur / 4, kMost);
}

}  // namespace

HeldFiles::HeldFiles() : capacity_(share_of_descriptors()) {}

HeldFiles::File HeldFiles::get(uint32_t file, const std::function<File()>& open) {
  std::unique_lock lock(mutex_);
  if (const auto held = files_.find(file); held != files_.end()) return held->second;
  const bool holds_any = !files_.empty();
  lock.unlock();
  try {
    File opened = open();
    lock.lock();
    if (files_.size() < capacity_) files_.emplace(file, opened);
    return opened;
  } catch (const StorageError&) {
    if (!holds_any) throw;
  }
  lock.lock();
  capacity_ = 0;
  files_.clear();
  lock.unlock();
  return open();
}

bool HeldFiles::is_full() {
  const std::scoped_lock lock(mutex_);
  return files_.size() >= capacity_;
}

}  // namespace torchcairn
