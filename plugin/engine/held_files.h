#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "engine/reader.h"

namespace torchcairn {

// Keeps the files of a checkpoint open between uses, so that reads survive its deletion. It takes a
// small share of the process's descriptors; further files are opened for each use. Thread-safe.
class HeldFiles {
 public:
  using File = std::shared_ptr<const OpenFile>;

  HeldFiles();

  // If `open` fails, perhaps for want of descriptors, all files are let go and it is tried again.
  File get(uint32_t file, const std::function<File()>& open);
  bool is_full();
  void clear() {
    const std::scoped_lock lock(mutex_);
    files_.clear();
  }

 private:
  std::mutex mutex_;
  size_t capacity_;
  std::map<uint32_t, File> files_;
};

}  // namespace torchcairn
